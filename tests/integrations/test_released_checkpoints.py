"""Checkpoints and adapters that commit 6540601 wrote give the logits that they gave then."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mrope
from mrope.integrations import from_pretrained
from tests.integrations.models import assert_same

RELEASED = Path(__file__).parents[1] / "released" / "checkpoints"


@pytest.mark.parametrize("name", ["circlerope", "cosmos", "yarn", "adapter"])
@torch.no_grad()
def test_it_opens_and_is_saved_again_on_its_scheme(name, tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # The adapter names its base by a relative path.
    stored = load_file("expected.safetensors")
    inputs = {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{name}/")}
    expected = inputs.pop("logits")

    model = from_pretrained(name)
    assert mrope.describe(model).differences
    assert_same(model(**inputs).logits[:, -2:], expected)
    model.save_pretrained("again")
    assert_same(from_pretrained("again")(**inputs).logits[:, -2:], expected)
