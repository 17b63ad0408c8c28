"""`verify` on stock vLLM, and our warnings against what vLLM really builds."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

import mrope
from tests.engines.parts import build, configure

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("family", "changes", "warning", "cause"),
    [
        ("qwen2_vl", {}, None, None),
        ("qwen2_5_vl", {}, None, None),
        ("qwen3_vl", {}, None, None),
        ("qwen3_vl", YARN, None, None),
        ("qwen3_vl", {"mrope_interleaved": None}, "vLLM runs it chunked", "allocation"),
        ("qwen2_5_vl", {"mrope_interleaved": True}, "vLLM runs it interleaved", "allocation"),
        ("qwen2_vl", YARN | {"rope_theta": 1e6}, "four times", "frequencies"),
        ("qwen2_5_vl", YARN | {"rope_theta": 1e6}, "four times", "frequencies"),
        ("qwen3_vl", {"mrope_section": None}, "1D RoPE", "1D"),
        ("qwen3_vl", {"rope_type": "linear", "factor": 2.0}, "1D RoPE", "1D"),
    ],
)
def test_there_is_a_warning_exactly_where_vllm_differs(
    saved, store, tmp_path, family, changes, warning, cause
):
    folder = shutil.copytree(saved(family, "stock"), tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    rope = config["text_config"]["rope_parameters"] | changes
    config["text_config"]["rope_parameters"] = {key: x for key, x in rope.items() if x is not None}
    (folder / "config.json").write_text(json.dumps(config))
    rotary = build(configure(str(folder)), store).language_model.model.layers[0].self_attn.rotary_emb

    warnings = mrope.spectrum(folder).warnings
    assert [warning in each for each in warnings] == [True] * bool(warning)
    if cause == "1D":
        assert not hasattr(rotary, "mrope_section")
        return

    def rotate(x, ids):
        return rotary.forward_native(ids[:, 0], x[0].flatten(1), x[0].flatten(1))[0].view(x.shape)

    report = mrope.verify(folder, rotate, max_position=4095)
    assert [fault.cause for fault in report.faults] == [cause] * bool(cause)


def features_of(batch):
    """What vLLM's processor would hand over. A video's range starts before its first marker."""
    kinds, features, index = batch["mm_token_type_ids"][0].tolist(), [], 0
    keys = {1: ["image_grid_thw"], 2: ["video_grid_thw", "second_per_grid_ts"]}
    values = {key: iter(batch[key]) for key in batch}
    while index < len(kinds):
        if not (kind := kinds[index]):
            index += 1
            continue
        item = {key: next(values[key]) for key in keys[kind] if key in values}
        data = MultiModalKwargsItem({key: SimpleNamespace(data=value) for key, value in item.items()})
        tokens = int(item[keys[kind][0]].prod()) // 4
        end = [at for at in range(index, len(kinds)) if kinds[at] == kind][tokens - 1] + 1
        start = index - (end - index > tokens)
        modality, place = ("image", "video")[kind - 1], PlaceholderRange(start, end - start)
        features.append(MultiModalFeatureSpec(data=data, modality=modality, identifier="", mm_position=place))
        index = end
    return features


@pytest.mark.parametrize(
    ("family", "scheme", "faults"),
    [
        ("qwen2_vl", "stock", []),
        ("qwen2_5_vl", "stock", [("video_time", 1)]),  # It multiplies in fp64, and transformers in fp32.
        ("qwen3_vl", "stock", []),
        ("qwen2_5_vl", "interleaved", []),
        ("qwen3_vl", "mrope-i", []),
    ],
)
def test_position_rules(saved, store, family, scheme, faults):
    model = build(configure(saved(family, scheme)), store)

    def place(batch):
        ids, delta = model.get_mrope_input_positions(batch["input_ids"][0].tolist(), features_of(batch))
        return ids[:, None], delta

    report = mrope.verify(saved(family, scheme), positions=place)
    assert [(fault.cause, fault.steps) for fault in report.faults] == faults
    assert "decoding offsets" in report.checked[0]


def test_the_finding_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "ports.md").read_text("utf-8")
    (source,) = [
        block for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "import get_rope" in block
    ]
    names = {}
    exec(source, names)
    assert "23 of 64 pairs" in names["fault"].message
