"""Batches whose token types, mask, position ids and media are not as a processor leaves them."""

import pytest
import torch

from examples import tiny
from tests.integrations.conversations import DISTINCT, right_or_refused
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    as_text,
    assert_same,
    generate,
    gradients,
    joined,
    labelled,
    on_variant,
    patched,
    stock,
    without,
)

typed_families = pytest.mark.parametrize("family", [*tiny.VISION_FAMILIES, "glm4v", "ernie4_5_vl_moe"])
both_calls = pytest.mark.parametrize("call", [lambda m, x: m(**x), generate], ids=["forward", "generate"])


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("rows", [1, 3, 4])  # Flat ids of 3 or 4 rows look like the axes of one.
def test_an_image_with_flat_position_ids(family, rows):
    model = patched(family)
    batch = tiny.batch([tiny.sample(model, 2, IMAGE, 3, seed=seed) for seed in range(rows)])
    flat = torch.arange(batch["input_ids"].shape[1], device=DEVICE).repeat(rows, 1)
    expected = stock(family)(**batch).logits
    with right_or_refused():
        assert_same(model(**batch, position_ids=flat).logits, expected)


@typed_families
@both_calls
@pytest.mark.parametrize("grid", [IMAGE, VIDEO], ids=["image", "video"])
def test_media_types_without_grids_are_refused(family, call, grid):
    model = patched(family)
    sample = tiny.sample(model, 2, grid, 3)
    inputs = {key: sample[key] for key in tiny.BY_TOKEN if key in sample}
    if family != "ernie4_5_vl_moe":  # Its `generate` takes no embeddings.
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    with pytest.raises(ValueError, match="grid"):
        call(model, inputs)


@typed_families
@both_calls
@pytest.mark.parametrize(("tokens", "types"), [("left", "right"), ("right", "left")])
def test_types_padded_on_the_other_side_are_refused(family, call, tokens, types):
    model = patched(family)
    samples = [tiny.sample(model, 4, IMAGE, 4), tiny.sample(model, 3, TALL_IMAGE, 3, seed=1)]
    batch = tiny.batch(samples, tokens)
    batch["mm_token_type_ids"] = tiny.batch(samples, types)["mm_token_type_ids"]
    with pytest.raises(ValueError, match="mm_token_type_ids"):
        call(model, batch)


def assert_dummy_is_unseen(model, grid, side):
    text, dummy = tiny.sample(model, 6), tiny.sample(model, grid)
    dummy["attention_mask"].zero_()
    beside = tiny.sample(model, 1, (grid[0], 6, 4), 2, seed=1)
    row = joined(dummy, text) if side == "left" else joined(text, dummy)
    for rows in ([row], [row, beside]):
        batch = tiny.batch(rows, side)
        logits = model(**batch).logits
        for index, alone in enumerate([text, beside][: len(rows)]):
            assert_same(logits[index, batch["attention_mask"][index] == 1], model(**alone).logits[0])
        model.zero_grad()
        logits.sum().backward()
        tower = next(
            module for name, module in model.named_modules() if name.endswith(("visual", "vision_tower"))
        )
        assert next(tower.parameters()).grad is not None  # Sharded ranks wait for it.


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("grid", [IMAGE, (2, 4, 4)], ids=["image", "video"])
def test_a_masked_dummy_runs_the_tower_and_changes_no_logits(family, side, grid):
    assert_dummy_is_unseen(patched(family), grid, side)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_masked_dummy_on_another_scheme(side):
    assert_dummy_is_unseen(on_variant("mrope-i"), IMAGE, side)


def tuned(model, method):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.mark.parametrize("family", ["llama", *tiny.VISION_FAMILIES])
@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_virtual_tokens_before_text_train_as_on_stock(family, method):
    model = patched(family)
    batch = labelled(tiny.batch([tiny.sample(model, 9), tiny.sample(model, 5, seed=1)], "right"))
    for inputs in (batch, without(batch, "mm_token_type_ids")):
        expected = gradients(tuned(stock(family), method), inputs)
        assert_same(gradients(tuned(patched(family), method), inputs), expected)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_prompt_tuning_trains_with_an_image(family):
    model = patched(family)
    samples = [tiny.sample(model, 2, IMAGE, 6), tiny.sample(model, 1, TALL_IMAGE, 2, seed=1)]
    batch, model = labelled(tiny.batch(samples, "right")), tuned(model, "PromptTuningConfig")
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=1)
    before = gradients(model, batch)["loss"]
    optimizer.step()
    assert model(**batch).loss < before


@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig"])
@pytest.mark.parametrize("parts", [(9,), (2, IMAGE, 3)], ids=["text", "image"])
@torch.no_grad()
def test_generate_after_virtual_tokens_equals_a_prefill(method, parts):
    model = tuned(patched(), method).eval()
    prompt = tiny.sample(model, *parts)
    result = generate(model, prompt)
    expected = model(**joined(prompt, as_text(result.sequences[:, -4:]))).logits[:, -5:-1]
    assert_same(torch.stack(result.logits, 1), expected)
