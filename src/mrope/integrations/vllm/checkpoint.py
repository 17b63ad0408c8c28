"""A checkpoint that stores its scheme, as a config that vLLM can read. What vLLM can't carry is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from mrope.schemes import Scheme, stored
from mrope.schemes.compatibility import check_fit
from mrope.schemes.configs import read_config

# vLLM's classes by model_type. Ours have the same names after `PREFIX`.
ARCHITECTURES = {
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}
PREFIX = "Mrope"
MAX_POSITION = 2**31 - 1  # vLLM keeps a prompt's positions in int32.
_STOCK_KEY = "mrope_stock_scheme"


def prepare_config(config: Any, document: Mapping[str, Any]) -> None:
    """Point `config`, which was parsed from `document`, to our class. A stock one is left as it is."""
    if (scheme := stored.read_stored(document)) is None:
        return
    architecture = ARCHITECTURES.get(config.model_type)
    if architecture is None or config.architectures not in (None, [architecture]):
        raise ValueError(
            f"on a stored scheme, vLLM serves only {', '.join(ARCHITECTURES.values())}; "
            f"got {config.architectures or config.model_type!r:.200}"
        )
    stock = read_config(stored.erased(config.to_dict()))
    _check_scheme(scheme, stock, config)
    stored.erased(config).update(
        {
            "architectures": [PREFIX + architecture],
            stored.STORED_KEY: scheme.to_dict(),
            _STOCK_KEY: stock.to_dict(),
        }
    )
    # Only our classes take this notice away, so no option can make another class run these weights.
    stored.replace_by_notice(vars(config.get_text_config()), "hidden_act")


def claim_scheme(vllm_config: Any) -> Scheme:
    """The scheme of a prepared config, if the engine's options let it run. The model can then be built."""
    config = vllm_config.model_config.hf_config
    if not hasattr(config, _STOCK_KEY):
        raise ValueError(f"the {PREFIX} classes need a checkpoint that was saved with {stored.STORED_KEY}")
    scheme, stock = (Scheme.from_dict(getattr(config, key)) for key in (stored.STORED_KEY, _STOCK_KEY))
    if changes := stock.differences(read_config(config.to_dict())):
        raise ValueError(
            "hf_overrides must leave the rotary settings of a stored scheme alone; got a change "
            f"({'; '.join(changes)}). Patch the model with the scheme that you want, and save it"
        )
    _check_scheme(scheme, stock, config)
    _refuse(list(_engine_obstacles(scheme, vllm_config)))
    stored.restore(vars(config.get_text_config()), "hidden_act")
    return scheme


def _check_scheme(scheme: Scheme, stock: Scheme, config: Any) -> None:
    check_fit(scheme, stock, config)
    _refuse(list(_scheme_obstacles(scheme, stock)))


def _scheme_obstacles(scheme: Scheme, stock: Scheme) -> Iterator[str]:
    if scheme.layout is not None and scheme.layout.fractional:
        yield f"{scheme.layout} gives fractional ids, and vLLM holds positions as integers"
    if scheme.text.stretch is not None:
        kind = type(scheme.text.origin.scaling).__name__ if scheme.text.origin else "its"
        yield f"{kind} scaling depends on a call's length, and vLLM mixes and cuts requests in its calls"
    if scheme.vision != stock.vision:
        yield "the vision tower has another rotation, and vLLM runs its own tower"


def _engine_obstacles(scheme: Scheme, vllm_config: Any) -> Iterator[str]:
    model, layout = vllm_config.model_config, scheme.layout
    media, speculation = model.multimodal_config, vllm_config.speculative_config
    if media.is_multimodal_pruning_enabled():
        yield "video_pruning_rate makes vLLM place the remaining tokens by its own rule"
    reads_time = scheme.rule and scheme.rule.video_time == "seconds" and (not layout or layout.keeps_time)
    if reads_time and media.enable_mm_embeds:
        yield "enable_mm_embeds lets a video arrive without its timing"
    if layout is None:
        return
    if speculation is not None and not speculation.method.startswith(("ngram", "suffix")):
        yield f"a draft model for speculative decoding has no table for the ids of {layout}"
    step = max(layout.scales or (1,)) * (layout.time_step or 1)
    if step * model.max_model_len > MAX_POSITION:
        yield f"{layout} can pass position {MAX_POSITION:,} within max_model_len, {model.max_model_len:,}"


def _refuse(obstacles: list[str]) -> None:
    if obstacles:
        raise ValueError(f"vLLM cannot serve this checkpoint's scheme: {'; '.join(obstacles)}")
