"""A patched model computes what the stock one does."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import mrope
from examples import tiny
from tests.integrations import models
from tests.integrations.models import (
    assert_same,
    assert_same_generation,
    generate,
    gradients,
    labelled,
    mixed_batch,
    patched,
    stock,
)

every_family = pytest.mark.parametrize("family", models.FAMILIES)
vision_families = pytest.mark.parametrize("family", tiny.VISION_FAMILIES)


@every_family
@pytest.mark.parametrize(("attention", "side"), [("sdpa", "left"), ("eager", "right")])
@models.with_and_without_deduplication
def test_logits_and_gradients_match_without_the_stock_rotation(
    family, attention, side, deduplicate, forbid_stock_rotation
):
    theirs, ours = stock(family, attention=attention), patched(family, deduplicate, attention=attention)
    inputs = labelled(mixed_batch(theirs, side))
    logits, expected = theirs(**inputs).logits, gradients(theirs, inputs)
    forbid_stock_rotation(ours)
    shown = models.compared(inputs, deduplicate)
    assert_same(ours(**inputs).logits[shown], logits[shown])
    assert_same(gradients(ours, inputs), expected)
    with pytest.raises(AssertionError, match="stock code ran"):
        theirs(**inputs)


@vision_families
@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2, 1], [2, 1, 0]])
def test_the_small_models_show_mixed_up_axes(family, order):
    model = patched(family)
    inputs = mixed_batch(model)
    ids = mrope.load(model.config).positions(inputs).ids
    assert (model(**inputs, position_ids=ids[order]).logits - model(**inputs).logits).abs().max() > 0.01


@every_family
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=["greedy", "beams", "static cache", "no cache"],
)
def test_generate_matches(family, options, forbid_stock_rotation):
    theirs, ours = stock(family), patched(family)
    inputs = mixed_batch(theirs)
    expected = generate(theirs, inputs, **options)
    forbid_stock_rotation(ours)
    assert_same_generation(generate(ours, inputs, **options), expected)


@vision_families
@models.with_and_without_deduplication
def test_text_alone_and_embeddings_match(family, deduplicate):
    theirs, ours = stock(family), patched(family, deduplicate)
    text = tiny.batch([tiny.sample(theirs, 7), tiny.sample(theirs, 3, seed=1)])
    embedded = {
        "inputs_embeds": theirs.get_input_embeddings()(text["input_ids"]),
        "attention_mask": text["attention_mask"],
    }
    shown = models.compared(text, deduplicate)
    assert_same(
        ours.model(text["input_ids"], text["attention_mask"])[0][shown], theirs.model(**text)[0][shown]
    )
    assert_same(ours(**embedded, return_dict=False)[0][shown], theirs(**embedded).logits[shown])
    for inputs in (text, embedded):
        assert_same_generation(generate(ours, inputs), generate(theirs, inputs))


@vision_families
def test_get_rope_index_takes_the_stock_arguments(family):
    theirs, ours = stock(family), patched(family)
    inputs = mixed_batch(theirs)
    first = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw")
    args, kwargs = [inputs[key] for key in first], models.without(inputs, *first)
    ids, deltas = theirs.model.get_rope_index(*args, **kwargs)
    assert_same(ours.model.get_rope_index(*args, **kwargs), (ids, deltas))
    ours(**inputs)
    assert torch.equal(ours.model.rope_deltas, deltas)


@vision_families
def test_positions_are_the_schemes_on_every_release(family, monkeypatch):
    """A long video at a fractional rate, which transformers 5.17 misplaces."""
    theirs, ours = stock(family), patched(family)
    inputs = tiny.sample(theirs, 2, (6, 4, 6), 3)
    if family == "qwen2_5_vl":
        inputs["second_per_grid_ts"] *= 0.75
    expected = theirs(**inputs, position_ids=mrope.load(theirs.config).positions(inputs).ids).logits
    towers, vision_ids = [], mrope.Scheme.vision_ids
    monkeypatch.setattr(mrope.Scheme, "vision_ids", lambda *args: towers.append(args) or vision_ids(*args))
    assert_same(ours(**inputs).logits, expected)
    assert len(towers) == 1


def test_a_video_without_timing_is_refused():
    model = patched("qwen2_5_vl")
    with pytest.raises(ValueError, match="second_per_grid_ts"):
        model(**models.without(mixed_batch(model), "second_per_grid_ts"))


@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    theirs, ours = stock(family).train(), patched(family).train()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = labelled(mixed_batch(theirs))
    assert_same(gradients(ours, inputs), gradients(theirs, inputs))


@every_family
@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(family, patch_first, forbid_stock_rotation):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        # No adapter on k, so the first layer rotates a q that needs a gradient beside a k that does not.
        targets = ["q_proj", "v_proj", "qkv"]
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        )

    theirs = adapt(stock(family))
    ours = adapt(patched(family)) if patch_first else mrope.patch(adapt(stock(family)))
    inputs = mixed_batch(theirs)
    expected, generated = gradients(theirs, labelled(inputs)), generate(theirs, inputs)
    forbid_stock_rotation(ours)
    assert_same(gradients(ours, labelled(inputs)), expected)
    assert_same_generation(generate(ours.merge_and_unload(), inputs), generated)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_vl"])
@models.with_and_without_deduplication
def test_yarn(family, deduplicate):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = tiny.model(family, rope_parameters=yarn, max_position_embeddings=128).to(models.DEVICE)
    inputs = mixed_batch(model)
    expected, shown = model(**inputs).logits, models.compared(inputs, deduplicate)
    assert_same(mrope.patch(model, deduplicate=deduplicate)(**inputs).logits[shown], expected[shown])


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen2_5_vl"])
def test_sliding_windows(family):
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    theirs, ours = stock(family, **window), patched(family, **window)
    inputs = mixed_batch(theirs)
    assert_same_generation(generate(ours, inputs), generate(theirs, inputs))


@pytest.mark.parametrize("family", ["qwen2", "qwen2_5_vl", "qwen3_vl"])
def test_flash_attention_is_handed_the_stock_arguments(family, monkeypatch):
    calls = []

    def record(module, q, k, v, attention_mask, **kwargs):
        calls.append((q, k, v, {key: value for key, value in kwargs.items() if value is not None}))
        return sdpa_attention_forward(module, q, k, v, None)

    registry = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(registry, "flash_attention_2", record)
    window = {} if family == "qwen3_vl" else {"use_sliding_window": True, "max_window_layers": 1}
    for model in (stock(family, **window), patched(family, **window)):
        model.config._attn_implementation = "flash_attention_2"
        model(**mixed_batch(model))
    assert calls
    assert_same(calls[len(calls) // 2 :], calls[: len(calls) // 2])


@every_family
def test_attentions_and_hidden_states_are_still_returned(family):
    theirs, ours = stock(family, attention="eager"), patched(family, attention="eager")
    inputs = {**mixed_batch(theirs), "output_attentions": True, "output_hidden_states": True}
    expected, actual = theirs(**inputs), ours(**inputs)
    assert len(actual.attentions) == 2
    assert_same((actual.attentions, actual.hidden_states), (expected.attentions, expected.hidden_states))


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_closer_to_float32_than_stock_at_far_positions(family, autocast):
    exact = patched(family)
    inputs = tiny.sample(exact, 40)
    inputs["position_ids"] = torch.arange(40, device=models.DEVICE)[None] * 400_001
    expected = exact(**inputs).logits

    def error(model):
        with torch.autocast(models.DEVICE, torch.bfloat16, enabled=autocast):
            logits = (model if autocast else model.bfloat16())(**inputs).logits
        return (logits - expected).square().mean().sqrt()

    assert error(patched(family)) < min(0.03, error(stock(family)))


@pytest.mark.hub
def test_smollm2_generates_the_same_tokens(forbid_stock_rotation):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.TOKENIZER)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.TOKENIZER, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = inputs.to(models.DEVICE)
    expected = generate(model.to(models.DEVICE), inputs, max_new_tokens=24).sequences
    forbid_stock_rotation(mrope.patch(model))
    assert torch.equal(generate(model, inputs, max_new_tokens=24).sequences, expected)
    assert "Paris" in tokenizer.decode(expected[0])
