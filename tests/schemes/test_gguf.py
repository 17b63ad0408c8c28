"""GGUF files, written by the `gguf` package with the keys that llama.cpp's converter writes."""

import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import mrope
from mrope import Linear, Scheme, Spec, YaRN
from mrope.schemes.gguf_metadata import ARCHITECTURES

gguf = pytest.importorskip("gguf")
SIZES = {"embedding_length": 4096, "head_count": 32, "head_count_kv": 8, "context_length": 32_768}
QWEN3_VL = {"rope_freq_base": 5e6, "rope_dimension_sections": [24, 20, 20, 0], "key_length": 128}
QWEN2_VL = {"rope_freq_base": 1e6, "rope_dimension_sections": [16, 24, 24, 0]}
QWEN3_5 = {
    "rope_freq_base": 1e7,
    "rope_dimension_sections": [11, 11, 10, 0],
    "key_length": 256,
    "rope_dimension_count": 64,
}
GLM = {"rope_dimension_sections": [8, 12, 12, 0], "rope_dimension_count": 64}
YARN = {
    "rope_scaling_type": gguf.RopeScalingType.YARN,
    "rope_scaling_factor": 1.1,
    "rope_scaling_orig_ctx_len": 512,
}
FILES = {
    "llama": ({"rope_dimension_count": 128}, Spec.plain(128, pairing="adjacent")),
    "qwen2": ({"rope_freq_base": 1e6}, Spec.plain(128, base=1e6)),
    "qwen3": ({"key_length": 64}, Spec.plain(64)),
    "qwen3moe": ({"key_length": 64}, Spec.plain(64)),
    "qwen2vl": (QWEN2_VL, mrope.load("qwen2.5-vl").text),
    "paddleocr": (QWEN2_VL, Spec.chunked(128, (16, 24, 24), base=1e6)),
    "qwen3vl": (QWEN3_VL, mrope.load("qwen3-vl").text),
    "qwen3vlmoe": (QWEN3_VL, mrope.load("qwen3-vl").text),
    "qwen35": (QWEN3_5, mrope.load("qwen3.5").text),
    "qwen35moe": (QWEN3_5, mrope.load("qwen3.5").text),
    "glm4": (GLM, replace(mrope.load("glm-4.1v").text, pairing="half")),
    "glm4moe": (GLM, Spec.chunked(128, (8, 12, 12), rotary_dim=64)),
}


@pytest.fixture
def write(tmp_path):
    def write(architecture, tensors=(), order=gguf.GGUFEndian.LITTLE, **settings):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture, endianess=order)
        writer.add_token_list([f"token {number}" for number in range(1000)])
        writer.add_token_types([1] * 1000)
        for name, value in (SIZES | settings).items():
            if value is not None:
                getattr(writer, f"add_{name}")(value)
        for name, tensor in {"token_embd.weight": np.ones((4, 8), np.float32), **dict(tensors)}.items():
            writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "model.gguf"

    return write


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_gives_its_text_rotation(write, architecture):
    settings, spec = FILES[architecture]
    assert architecture in gguf.MODEL_ARCH_NAMES.values()
    assert mrope.load(write(architecture, **settings)) == Scheme(spec)


@pytest.mark.parametrize(
    ("settings", "scaling"),
    [
        (YARN, YaRN(1.1, 512)),
        (
            YARN | {"rope_scaling_yarn_beta_fast": 16, "rope_scaling_yarn_attn_factor": 1.3},
            YaRN(1.1, 512, beta_fast=16, amplitude=1.3),
        ),
        ({"rope_scaling_factor": 2.5}, Linear(2.5)),
        ({"rope_scaling_type": gguf.RopeScalingType.NONE, "rope_scaling_factor": 2.5}, None),
    ],
)
def test_scalings(write, settings, scaling):
    assert (
        mrope.load(write("qwen3vl", **QWEN3_VL, **settings)).text
        == mrope.load("qwen3-vl").scaled(scaling).text
    )


def test_the_divisors_of_llama_3(write):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 1024}
    expected = LlamaRotaryEmbedding(transformers.LlamaConfig(rope_parameters=rope)).inv_freq.double()
    divisors = 5e5 ** -(np.arange(64) / 64) / expected.numpy()
    path = write("llama", {"rope_freqs.weight": divisors.astype(np.float32)}, rope_freq_base=5e5)
    found = torch.tensor(mrope.load(path).text.frequencies, dtype=torch.float64)
    torch.testing.assert_close(found, expected, rtol=2**-23, atol=0)


def test_either_byte_order_any_name_and_no_need_of_the_weights(write):
    path = write("qwen3vl", order=gguf.GGUFEndian.BIG, **QWEN3_VL)
    path.with_name("blob").write_bytes(path.read_bytes()[:-100])
    assert mrope.load(path.with_name("blob")).text == mrope.load("qwen3-vl").text


def test_transformers_is_verified_only_where_the_channels_are_in_its_order(write):
    assert mrope.verify(write("qwen3vl", **QWEN3_VL)).faults == []
    with pytest.raises(ValueError, match="give a function or a probe"):
        mrope.verify(write("llama"))


def test_a_derived_architecture(write):
    path = write("mine", **QWEN3_VL)
    with pytest.raises(ValueError, match=r"must be one of llama, .*; got 'mine'.*family="):
        mrope.load(path)
    assert mrope.load(path, family="qwen3_vl").text == mrope.load("qwen3-vl").text
    with pytest.raises(ValueError, match="the family of a GGUF file must be one of"):
        mrope.load(path, family="smolvlm")


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("clip", {}, "got a vision tower"),
        ("glm4", {}, "dimension_sections must be given"),
        ("qwen3", QWEN3_VL, "dimension_sections must be absent"),
        ("qwen2vl", {"rope_dimension_sections": [16] * 4}, "no pairs to a fourth axis"),
        ("qwen2vl", {"rope_dimension_sections": [16, 24, 20, 0]}, "60 pairs given, 64 needed"),
        ("qwen2", {"rope_dimension_count": 64}, "must be the head size"),
        ("qwen2", {"head_count": None}, "attention.head_count must be an integer"),
        ("qwen2", {"head_count": [32, 16]}, "attention.head_count must be an integer"),
        ("qwen2", {"rope_scaling_type": gguf.RopeScalingType.LONGROPE}, "none, linear or yarn"),
        (
            "qwen2",
            YARN | {"rope_scaling_yarn_log_mul": 0.1},
            "yarn_log_multiplier', which mrope does not know",
        ),
        ("llama", {"tensors": {"rope_factors_long.weight": np.ones(64, np.float32)}}, "rotary tensor"),
        ("llama", {"tensors": {"rope_freqs.weight": np.ones(32, np.float32)}}, "must hold 64 floats"),
        ("llama", {"tensors": {"rope_freqs.weight": np.zeros(64, np.float32)}}, "must be above 0"),
    ],
)
def test_what_is_not_understood_is_refused(write, architecture, settings, message):
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        mrope.load(write(architecture, **settings))


def test_a_file_that_is_cut_inside_its_metadata(write):
    path = write("qwen3vl", **QWEN3_VL)
    whole = path.read_bytes()
    end = whole.index(b"token_embd")
    for length in (*range(4, 140, 7), *range(140, end, 997), *range(end - 300, end, 13)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="the GGUF file cannot be read"):
            mrope.load(path)


def one_list(kind, count):
    return struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", gguf.GGUFValueType.ARRAY, kind, count)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<IQQ", 3, 0, 2**60), "at most 65,536 keys"),
        (struct.pack("<IQQ", 3, 2**60, 0), "at most 65,536 tensors"),
        (struct.pack("<IQQQ", 3, 0, 1, 2**60), "at most 64 MiB"),
        (struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (struct.pack("<IQQ", 3, 0, 0), "must name its general.architecture"),
        (one_list(gguf.GGUFValueType.INT32, 2**60), "at most 4,194,304 items"),
        (one_list(gguf.GGUFValueType.ARRAY, 1), "may not hold lists"),
        (one_list(99, 100), "cannot be read"),
    ],
    ids=range(8),
)
def test_limits(tmp_path, header, message):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + header + bytes(64))
    with pytest.raises(ValueError, match=message):
        mrope.load(tmp_path / "model.gguf")


def test_the_package_has_each_method_that_we_override():
    from mrope.schemes.gguf_reader import MetadataReader

    ours = {name for name, value in vars(MetadataReader).items() if callable(value)}
    assert ours - vars(gguf.GGUFReader).keys() == {"_end_of_list"}


def test_without_the_package(write, monkeypatch):
    path = write("llama")
    monkeypatch.delitem(sys.modules, "mrope.schemes.gguf_reader", raising=False)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ValueError, match=r"pip install mrope\[gguf\]"):
        mrope.load(path)
