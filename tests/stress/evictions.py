"""A stream in bfloat16, whose error and memory must not grow with the number of evictions."""

import torch

import mrope
from examples import tiny
from tests.integrations.models import IMAGE, joined, patched


@torch.no_grad()
def run(count):
    """Check that, and return the logits' error before and after `count` evictions."""
    model = patched(num_hidden_layers=1).bfloat16()
    cache, prompt = mrope.StreamingCache(model, 2), tiny.sample(model, 8)
    frame, filler = tiny.sample(model, 1, IMAGE), tiny.sample(model, 3)["input_ids"]
    expected = patched(num_hidden_layers=1)(**joined(prompt, frame, frame)).logits

    def error_and_memory():
        for _ in range(3):
            cache.start_frame()
            logits = model(**frame, past_key_values=cache).logits
        tensors = [*vars(cache).values(), *vars(cache.layers[0]).values(), *cache._prompt_keys]
        memory = sum(x.untyped_storage().nbytes() for x in tensors if isinstance(x, torch.Tensor))
        return (logits - expected[:, -logits.shape[1] :]).square().mean().sqrt().item(), memory

    model(**prompt, past_key_values=cache)
    first_error, first_memory = error_and_memory()
    for _ in range(count):
        cache.start_frame()
        model.model(filler, past_key_values=cache)
    error, memory = error_and_memory()
    assert error < 1.25 * first_error < 0.03, (first_error, error)
    assert memory == first_memory, (first_memory, memory)
    return first_error, error
