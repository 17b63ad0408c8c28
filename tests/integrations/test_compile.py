"""A patched model under torch.compile."""

import pytest
import torch
from transformers import CompileConfig, StaticCache

from examples import tiny
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    assert_same,
    assert_same_generation,
    cache_of,
    generate,
    mixed_batch,
    patched,
    stock,
)


@pytest.fixture(autouse=True)
def _no_recompiling():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_decoder_layer_compiles_whole_and_once(family):
    ours, theirs = patched(family).get_decoder(), stock(family).get_decoder()
    backend = "inductor" if family == "qwen3_vl" else "aot_eager"
    compiled = torch.compile(ours.layers[0], backend=backend, fullgraph=True, dynamic=True)
    for length in (7, 19, 300):
        x = torch.randn(3, length, 64, device=DEVICE, requires_grad=True)
        ids, upstream = torch.randint(30, (3, 3, length), device=DEVICE), torch.randn_like(x) / length

        def run(layer, decoder, x=x, ids=ids, upstream=upstream):
            y = layer(x, position_embeddings=decoder.rotary_emb(x, ids))
            return y, torch.autograd.grad(y, [x, *layer.parameters()], upstream)

        assert_same(run(compiled, ours), run(theirs.layers[0], theirs))


def test_generate_compiles_its_decoding_step_whole_and_once():
    model, graphs = patched(), []
    inputs = mixed_batch(model)
    config = CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    assert_same_generation(generate(model, inputs, **options), generate(model, inputs))
    assert len(graphs) == 1


@torch.no_grad()
def test_a_compiled_forward_prefills_a_static_cache_whose_offsets_are_kept():
    model = patched()
    text = tiny.batch([tiny.sample(model, 9), tiny.sample(model, 4)])
    caches = [StaticCache(model.config, max_cache_len=32) for _ in range(2)]
    expected = generate(model, text, past_key_values=caches[0], max_new_tokens=1)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert_same_generation(generate(model, text, past_key_values=caches[1], max_new_tokens=1), expected)
    del model.forward
    mask = torch.nn.functional.pad(text["attention_mask"], (0, 1), value=1)
    assert_same(*(model(expected.sequences[:, -1:], mask, past_key_values=cache).logits for cache in caches))


@torch.no_grad()
def test_text_on_a_warm_cache_compiles_whole():
    model = patched()
    prompt, tokens = tiny.sample(model, 2, IMAGE, 1), tiny.sample(model, 3)["input_ids"]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = model(tokens, past_key_values=cache_of(model(**prompt))).logits
    assert_same(compiled(tokens, past_key_values=cache_of(model(**prompt))).logits, expected)


@torch.no_grad()
def test_offsets_follow_the_rows_of_a_cache_that_a_compiled_call_made():
    model = patched()
    prompt = tiny.sample(model, 4)["input_ids"].repeat(2, 1)
    ids = torch.arange(4, device=DEVICE) + torch.tensor([[0], [50]], device=DEVICE)
    cache = cache_of(torch.compile(model, backend="eager", fullgraph=True)(prompt, position_ids=ids))
    cache.batch_select_indices(torch.tensor([1]))
    expected = model(torch.cat([prompt[:1], prompt[:1]], dim=1)).logits[:, 4:]
    assert_same(model(prompt[:1], past_key_values=cache).logits, expected)
