"""The text rotation that a GGUF file's metadata describes.

The file has no tower, and one architecture stands for families that count video time in different ways. So
its scheme has neither a vision rotation nor a rule.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mrope.schemes.configs import find_decoder, read_config
from mrope.schemes.keys import Config, read_count, read_head_dim
from mrope.schemes.scheme import Scheme
from mrope.spec import Pairing, Spec
from mrope.spec.numbers import check_float, check_list


class Architecture(NamedTuple):
    model_type: str  # Of the language model in transformers.
    pairing: Pairing = "half"  # In the file. The converter reorders the channels of some families' q and k.


ARCHITECTURES = {
    "llama": Architecture("llama", "adjacent"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen2vl": Architecture("qwen2_vl_text"),
    "qwen3vl": Architecture("qwen3_vl_text"),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text"),
    "qwen35": Architecture("qwen3_5_text"),
    "qwen35moe": Architecture("qwen3_5_moe_text"),
    "glm4": Architecture("glm4v_text"),
    "glm4moe": Architecture("glm4v_moe_text"),
    "paddleocr": Architecture("paddleocr_vl_text"),
}
_MAGIC = b"GGUF"
_ARCHITECTURE = "general.architecture"
_DIVISORS = "rope_freqs.weight"  # One for each pair. Llama 3's scaling is stored in this way.
# Each key of the file, after the architecture's name, and what a transformers config calls it.
_SIZES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_WIDTH, _SECTIONS = "rope.dimension_count", "rope.dimension_sections"
_WITHOUT_EFFECT = ("rope.scaling.finetuned",)


def is_gguf(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_gguf(path: str, family: str | None) -> tuple[Scheme, Config]:
    """The scheme, and a transformers config that gives the same. That is empty if none does."""
    metadata, tensors = _read_file(path)
    name = metadata.get(_ARCHITECTURE)
    architecture = _find_architecture(name, family)
    prefix = f"{name}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if metadata.get("split.count", 1) != 1 and not metadata.get("GGUF.tensor_count") and name == "llama":
        raise ValueError(f"the first part of a split llama must hold tensors, or {_DIVISORS} can't be found")
    config = _as_config(architecture.model_type, own)
    stock = read_config(config).text
    spec = _apply_divisors(replace(stock, pairing=architecture.pairing), tensors)
    return Scheme(spec), config if spec == stock else {}


def _read_file(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        from mrope.schemes.gguf_reader import MetadataReader
    except ImportError as error:
        raise ValueError("GGUF files need `pip install mrope[gguf]`") from error
    try:
        reader = MetadataReader(path)
        name = reader.fields.get(_ARCHITECTURE)
        wanted = (_ARCHITECTURE, "split.", "GGUF.", f"{name and name.contents()}.")
        metadata = {
            key: _as_written(field.contents(), field.types[0].name)
            for key, field in reader.fields.items()
            if key.startswith(wanted)
        }
    except (ValueError, KeyError, OverflowError, OSError) as error:
        raise ValueError(f"the GGUF file cannot be read: {error!s:.200}") from error
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}


def _as_written(value: Any, kind: str) -> Any:
    """The shortest decimal that gives a float32, so that a factor of 1.1 is the config's 1.1 again."""
    import numpy as np

    return float(str(np.float32(value))) if kind == "FLOAT32" else value


def _find_architecture(name: object, family: str | None) -> Architecture:
    if not isinstance(name, str):
        raise ValueError(
            "the GGUF file must name its general.architecture; of a split model, give the first part"
        )
    if name == "clip":
        raise ValueError("the GGUF file must hold a language model; got a vision tower (mmproj)")
    if family is None:
        if name not in ARCHITECTURES:
            raise ValueError(
                f"general.architecture must be one of {', '.join(ARCHITECTURES)}; got {name!r:.80}. For a "
                "model that is derived from one of these, name its family: mrope.load(source, family=...)"
            )
        return ARCHITECTURES[name]
    by_type = {each.model_type: each for each in ARCHITECTURES.values()}
    if (found := by_type.get(family) or by_type.get(f"{family}_text")) is None:
        known = ", ".join(each.removesuffix("_text") for each in by_type)
        raise ValueError(f"the family of a GGUF file must be one of {known}; got {family}")
    return found


def _as_config(model_type: str, own: Config) -> Config:
    known = {*_ROPE, _WIDTH, _SECTIONS, *_WITHOUT_EFFECT}
    if unknown := [key for key in own if key.startswith("rope.") and key not in known]:
        raise ValueError(
            f"the GGUF file has the rotary setting {unknown[0]!r:.80}, which mrope does not know"
        )
    for key in ("embedding_length", "attention.head_count", "context_length"):
        read_count({key: own.get(key)}, key)
    config = {"model_type": model_type, **{name: own[key] for key, name in _SIZES.items() if key in own}}
    config["head_dim"] = head_dim = read_head_dim(config, "hidden_size", "num_attention_heads")
    # As in llama.cpp, a factor without a type is linear, and one of 0 is none.
    rope: dict[str, Any] = {"rope_theta": 1e4, "rope_type": "linear"}
    rope |= {name: own[key] for key, name in _ROPE.items() if key in own}
    if rope["rope_type"] == "none" or (rope["rope_type"] == "linear" and not rope.get("factor")):
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    elif rope["rope_type"] not in ("linear", "yarn"):
        raise ValueError(f"rope.scaling.type must be none, linear or yarn; got {rope['rope_type']!r:.80}")

    decoder, width = find_decoder(config)[0], read_count({_WIDTH: head_dim, **own}, _WIDTH)
    if decoder.partial:
        rope["partial_rotary_factor"] = width / head_dim
    elif width != head_dim:
        raise ValueError(f"{_WIDTH} must be the head size in this family, {head_dim}; got {width}")
    if (decoder.allocation == "plain") != (_SECTIONS not in own):
        expected, found = ("absent", "some") if _SECTIONS in own else ("given", "none")
        raise ValueError(f"{_SECTIONS} must be {expected} for a {model_type} model; got {found}")
    if _SECTIONS in own:
        sections = check_list(_SECTIONS, own[_SECTIONS], 3, 4)
        if any(sections[3:]):
            raise ValueError(f"{_SECTIONS} must give no pairs to a fourth axis; got {sections!r:.80}")
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": decoder.allocation == "interleaved"}
    return {**config, "rope_parameters": rope}


def _apply_divisors(spec: Spec, tensors: dict[str, Any]) -> Spec:
    if unknown := tensors.keys() - {_DIVISORS}:
        raise ValueError(
            f"the GGUF file has the rotary tensor {min(unknown)!r:.80}, which mrope does not know"
        )
    if not tensors:
        return spec
    pairs, stored = len(spec.axes), tensors[_DIVISORS]
    if stored.shape != (pairs,) or stored.dtype.kind != "f":
        raise ValueError(f"{_DIVISORS} must hold {pairs} floats; got {list(stored.shape)} of {stored.dtype}")
    divisors = [check_float(f"each of {_DIVISORS}", each, above=0) for each in stored.tolist()]
    frequencies = tuple(rate / divisor for rate, divisor in zip(spec.frequencies, divisors, strict=True))
    return replace(spec, frequencies=frequencies)
