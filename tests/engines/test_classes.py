"""The plug-in inside vLLM's own classes, against the patched transformers model."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

import mrope
from tests.engines.checkpoints import PROMPTS, VIDEO, Prompt, pixels
from tests.engines.parts import build, configure, request


@torch.inference_mode()
def check_decoder(folder, config, model):
    patched = mrope.integrations.from_pretrained(folder).model.language_model
    processor, errors = transformers.AutoProcessor.from_pretrained(folder), []
    for prompt in PROMPTS[:3]:
        # vLLM tokenizes before it writes a timestamp, and transformers after, when a space joins its "<".
        prompt = prompt._replace(text=prompt.text.replace(" <|", "<|"))
        inputs, (tokens, features) = prompt.for_transformers(processor), request(config, prompt)
        placed = mrope.load(folder).positions(inputs)
        ids, delta = model.get_mrope_input_positions(tokens, features)
        assert (tokens, delta) == (inputs["input_ids"][0].tolist(), placed.deltas.item())

        embeds = torch.randn(len(tokens), 256, generator=torch.Generator().manual_seed(0))
        expected = patched(inputs_embeds=embeds[None], position_ids=placed.ids).last_hidden_state[0]
        # As in the engine, the ids are a view of a wider buffer.
        buffer = torch.nn.functional.pad(ids, (0, 1025 - len(tokens)))
        with set_current_vllm_config(config), set_forward_context(None, config):
            found = model(None, buffer[:, : len(tokens)], inputs_embeds=embeds.clone())
        errors.append(float((found - expected).abs().max()))
    print(f"\nhidden states are off by {max(errors):.1e}")
    assert all(error < 1e-4 for error in errors)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("qwen2_vl", "videorope"),
        ("qwen2_5_vl", "interleaved"),
        ("qwen2_5_vl", "mhrope"),
        ("qwen3_vl", "chunked-yarn"),
        ("qwen3_vl", "mrope-i"),
    ],
)
def test_the_eager_decoder_equals_that_of_transformers(saved, store, family, scheme):
    config = configure(saved(family, scheme))
    check_decoder(saved(family, scheme), config, build(config, store))


@pytest.mark.parametrize(("family", "scheme"), [("qwen2_5_vl", "interleaved"), ("qwen3_vl", "mrope-i")])
def test_the_compiled_decoder_does_too_and_again_from_the_cache(
    saved, store, tmp_path, monkeypatch, family, scheme
):
    # This pass rewrites calls of vLLM's GPU kernels, and can't even name them here.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    configs = [configure(saved(family, scheme), enforce_eager=False) for _ in range(2)]
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    for is_restart, config in enumerate(configs):
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE  # The default on a GPU.
        config.compilation_config.compile_sizes = []
        model = build(config, store)
        check_decoder(saved(family, scheme), config, model)
        assert model.language_model.model.aot_compiled_fn is not None
        assert model.language_model.model.was_aot_compile_fn_loaded_from_disk == is_restart


def test_compiled_graphs_are_not_shared_between_schemes(saved):
    config = configure(saved("qwen3_vl", "mrope-i"))
    before = aot_compile_hash_factors(config)
    config.model_config.hf_config.mrope_scheme = mrope.load(saved("qwen3_vl", "chunked-yarn")).to_dict()
    assert aot_compile_hash_factors(config) != before


@pytest.mark.parametrize(("scheme", "is_exact"), [("interleaved", True), ("stock", False)])
def test_a_model_in_bf16_keeps_the_timing_that_stock_vllm_rounds(saved, store, scheme, is_exact):
    folder, hour = saved("qwen2_5_vl", scheme), Prompt(f"{VIDEO}?", (), ((pixels(768, 32, 32), 768 / 3580),))
    config = configure(folder, dtype="bfloat16")
    ids, _ = build(config, store).get_mrope_input_positions(*request(config, hour))
    inputs = hour.for_transformers(transformers.AutoProcessor.from_pretrained(folder))
    errors = (ids - mrope.load(folder).positions(inputs).ids[:, 0])[0, 1:385].abs()
    print(f"\n{scheme}: {errors.count_nonzero()} of 384 frames are off, by up to {errors.max()} steps")
    assert errors.max() == (0 if is_exact else 8)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_stock_checkpoint_is_left_to_vllm(saved, store, family):
    model = build(configure(saved(family, "stock")), store)
    assert [module for module in model.modules() if type(module).__module__.startswith("mrope")] == []
    assert type(model.language_model.model.layers[0].self_attn.rotary_emb) is MRotaryEmbedding


def test_fractional_ids_are_refused_at_start_up(saved):
    with pytest.raises(ValueError, match=r"Layout\.circle\(.*\) gives fractional ids"):
        configure(saved("qwen3_vl", "circlerope"))


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video_pruning_rate": 0.5}, "video_pruning_rate"),
        ({"hf_overrides": {"text_config": {"rope_parameters": YARN}}}, "hf_overrides must leave"),
        ({"hf_overrides": {"architectures": ["Qwen3VLForConditionalGeneration"]}}, "another rotary scheme"),
        ({"model_impl": "transformers"}, "Mrope|another rotary scheme"),
    ],
)
def test_no_option_runs_the_weights_on_another_scheme(saved, store, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        build(configure(saved("qwen3_vl", "mrope-i"), **options), store)


@pytest.mark.parametrize("served", ["mrope-i", "chunked-yarn", "stock"])
def test_an_adapter_needs_a_base_on_its_scheme(saved, store, tmp_path, served):
    trained = mrope.integrations.from_pretrained(saved("qwen3_vl", "mrope-i"))
    peft.get_peft_model(trained, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    config = configure(saved("qwen3_vl", served), enable_lora=True)
    model, manager = build(config, store), LRUCacheWorkerLoRAManager(config, torch.device("cpu"), {})
    with set_current_vllm_config(config):
        manager.create_lora_manager(model, config)
    adapter = LoRARequest("trained", 1, str(tmp_path))
    if served == "mrope-i":
        assert manager.add_adapter(adapter)
    else:
        with pytest.raises(ValueError, match="adapter must be on the scheme of the served model"):
            manager.add_adapter(adapter)


def test_the_entry_point_is_quiet_and_loads_no_model_or_kernel():
    script = """
import sys, vllm.plugins
vllm.plugins.load_general_plugins()
assert "mrope.integrations.vllm.plugin" in sys.modules
sys.exit(sorted({"numba", "vllm.model_executor.models.qwen2_vl"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "parser" not in result.stdout + result.stderr
