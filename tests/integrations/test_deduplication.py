"""A patched model computes each distinct token once, and gives the results of the stock one."""

import sys

import pytest
import torch

import mrope
from mrope.integrations.hf import deduplication
from tests.integrations.conversations import (
    CACHES,
    PAD,
    Item,
    extended,
    feed_and_check,
    inputs_of,
    padded,
    turn,
)
from tests.integrations.groups import (
    SERVED,
    assert_same_step,
    count_distinct,
    counting,
    prompt_for,
    training_batch,
    tree,
)
from tests.integrations.models import (
    IMAGE,
    VIDEO,
    assert_same,
    assert_same_generation,
    cache_of,
    generate,
    gradients,
    on_variant,
    patched,
    stock,
    without,
)

WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


def pair(family, **settings):
    return patched(family, **settings).train(), stock(family, **settings).train()


@pytest.mark.parametrize("family", SERVED)
def test_loss_and_gradients_of_a_tree_of_prefixes(family):
    model, theirs = pair(family)
    rows = tree(model)
    inputs = training_batch(model, rows)
    assert_same_step(model, theirs, inputs, count_distinct(rows))
    summary = f"computed {count_distinct(rows)} of {inputs['input_ids'].numel()} tokens"
    assert mrope.describe(model).latest_call == summary


@pytest.mark.parametrize("family", SERVED)
@torch.no_grad()
def test_outputs_come_in_the_callers_shapes(family):
    model, theirs = patched(family), stock(family)
    inputs = inputs_of(model, padded(tree(model), "left")) | {"output_hidden_states": True}
    with counting(model) as counts:
        actual = model(**inputs)
    expected, real = theirs(**inputs), inputs["attention_mask"] == 1
    assert counts[0] <= real.sum()
    assert actual.keys() == expected.keys()
    assert actual.logits.isfinite().all()
    pairs = zip(
        (actual.logits, *actual.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    )
    for ours, other in pairs:
        assert_same(ours[real], other[real])
    for ours, other in zip(cache_of(actual).layers, cache_of(expected).layers, strict=True):
        if hasattr(other, "keys"):
            assert_same(
                *([x.keys.transpose(1, 2)[real], x.values.transpose(1, 2)[real]] for x in (ours, other))
            )
        else:
            assert_same(*([x.conv_states[0], x.recurrent_states[0]] for x in (ours, other)))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_tuple_comes_back_on_request(family):
    model, theirs = patched(family), stock(family)
    inputs = inputs_of(model, [prompt_for(model)] * 2) | {"return_dict": False}
    with counting(model) as counts:
        actual = model.model(**inputs)
    assert isinstance(actual, tuple)
    assert_same(actual[0], theirs.model(**inputs)[0])
    assert counts == [inputs["input_ids"].shape[1]]


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "glm4v_moe", "ernie4_5_vl_moe"])
def test_the_auxiliary_loss_counts_a_shared_token_for_each_row(family):
    model, theirs = pair(family, router_aux_loss_coef=1.0)
    rows = tree(model)
    inputs = training_batch(model, rows) | {"output_router_logits": True}
    assert_same_step(model, theirs, inputs, count_distinct(rows))
    real = inputs["attention_mask"].flatten() == 1
    assert_same(
        *(
            [x[real] for x in each.model(**without(inputs, "labels")).router_logits]
            for each in (model, theirs)
        )
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", {"attention": "eager"}),
        ("qwen3_5", {"attention": "eager"}),
        ("qwen2_5_vl", WINDOW),
        ("qwen3", WINDOW | {"attention": "eager"}),
    ],
)
def test_eager_attention_and_sliding_windows(family, settings):
    model, theirs = pair(family, **settings)
    rows = tree(model)
    assert_same_step(model, theirs, training_batch(model, rows), count_distinct(rows))
    prompts = inputs_of(model, padded(rows))
    assert_same_generation(generate(model, prompts), generate(theirs, prompts))


@pytest.mark.parametrize("variant", ["circlerope", "videorope"])
def test_another_scheme(variant):
    model, whole = on_variant(variant), mrope.patch(on_variant(variant), deduplicate=False)
    rows = tree(model)
    assert_same_step(model, whole, training_batch(model, rows), count_distinct(rows))


def test_padding_on_both_sides_and_between_tokens():
    model, theirs = pair("qwen3_vl")
    prompt, answers = prompt_for(model), [turn(model, 3, seed=seed) for seed in (1, 2, 3)]
    rows = [[PAD] * 4 + prompt + answers[0], [*prompt, PAD, PAD, *answers[1]], prompt + answers[2]]
    assert_same_step(model, theirs, training_batch(model, rows), count_distinct(rows))


@pytest.mark.parametrize("key", ["pixel_values_videos", "second_per_grid_ts"])
def test_equal_tokens_with_other_pixels_or_timing_share_nothing_from_there_on(key):
    model, theirs = pair("qwen2_5_vl")
    row = turn(model, 20, VIDEO, 4)
    item = row[21].item
    changed = item.inputs[key].clone()
    changed[-1] += 1  # In the last frame alone.
    other = Item(item.inputs | {key: changed})
    rows = [row, [token._replace(item=token.item and other) for token in row]]
    assert_same_step(model, theirs, training_batch(model, rows), 2 * len(row) - 21 - 24)


@pytest.mark.parametrize("checksums", ["real", "colliding"])
def test_features_that_differ_only_in_a_later_layer_are_not_shared(checksums, monkeypatch):
    if checksums == "colliding":
        monkeypatch.setattr(deduplication, "_checksums", lambda x: x.new_zeros(len(x), dtype=torch.int32))
    ours, theirs = (model.get_decoder().requires_grad_(False) for model in pair("qwen3_vl"))
    device = ours.device
    inputs = {
        "inputs_embeds": torch.randn(1, 12, 64, device=device).repeat(2, 1, 1),
        "visual_pos_masks": (torch.arange(12, device=device) // 4 == 1).repeat(2, 1),
        "deepstack_visual_embeds": [torch.randn(8, 64, device=device)],
    }
    with counting(ours) as counts:
        assert_same(ours(**inputs).last_hidden_state, theirs(**inputs).last_hidden_state)
    assert counts == [20 if checksums == "real" else 24]


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_gradient_checkpointing(family, reentrant):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, theirs = pair(family)
    rows = tree(model)
    assert_same_step(adapt(model), adapt(theirs), training_batch(model, rows), count_distinct(rows))


@pytest.mark.parametrize("family", SERVED)
@torch.no_grad()
def test_a_replaced_rotation_is_called_on_the_distinct_tokens(family, monkeypatch):
    model, theirs = patched(family), stock(family)
    modeling = sys.modules[type(theirs.get_decoder().layers[-1].self_attn).__module__]
    rotate = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, *rest: rotate(2 * q, *rest))
    inputs = inputs_of(model, [prompt_for(model)] * 2)
    with counting(model) as counts:
        assert_same(model(**inputs).logits, theirs(**inputs).logits)
    assert counts == [inputs["input_ids"].shape[1]]


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5", "smolvlm"])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 3}, {"num_beams": 3}],
    ids=["rows", "samples", "beams"],
)
def test_generate_prefills_a_prompt_once(family, options):
    model, theirs = patched(family), stock(family)
    rows = [prompt_for(model) + turn(model, length, seed=length) for length in (2, 5)]
    rows = [rows[0], rows[0][:-2] + rows[1][-5:], rows[1]]
    inputs = inputs_of(model, padded(rows))
    torch.manual_seed(0)
    with counting(model) as counts:
        actual = generate(model, inputs, **options)
    torch.manual_seed(0)
    assert_same_generation(actual, generate(theirs, inputs, **options))
    assert counts[0] == len(rows[0]) + 5


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("kind", CACHES)
@torch.no_grad()
def test_a_conversation_goes_on_from_a_shared_prefill(family, kind):
    model = patched(family)
    rows, cache = padded(tree(model)), CACHES[kind](model)
    with counting(model) as counts:
        model(**inputs_of(model, rows), past_key_values=cache)
    assert counts == [count_distinct(rows)]
    longer = extended(rows, [turn(model, 1, IMAGE, 1, seed=seed) for seed in range(len(rows))])
    feed_and_check(model, cache, longer, len(rows[0]))


def varlen_attention(
    calls, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal
):
    """FlashAttention's varlen function as its documentation defines it: the last query sees the last key."""
    lengths, key_lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k, causal) == (max(lengths), max(key_lengths), True)
    calls.append(len(q))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).split(key_lengths) for x in (k, v))
    outputs = []
    for queries, keys, values in zip(q.split(lengths), k, v, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
        mask = torch.ones_like(scores).tril(len(keys) - len(queries)).log()
        outputs.append(torch.einsum("hqk,khd->qhd", (scores + mask).softmax(-1), values))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl", "qwen3_5"])
def test_flash_attention_gets_one_varlen_call(family, monkeypatch):
    def flash(q, k, v, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **rest):
        assert mask is None
        bounds = cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k
        return varlen_attention(calls, q[0], k[0], v[0], *bounds, rest["softmax_scale"], rest["is_causal"])[
            None
        ]

    (model, theirs), calls = pair(family), []
    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", flash)
    model.get_decoder().config._attn_implementation_internal = "flash_attention_2"
    rows = tree(model)
    assert_same_step(model, theirs, training_batch(model, rows), count_distinct(rows))
    assert set(calls) == {count_distinct(rows)}


def test_autocast_is_no_less_accurate_than_in_stock():
    model, theirs = pair("qwen3")
    inputs = training_batch(model, tree(model))
    exact = torch.cat([x.flatten() for x in gradients(theirs, inputs).values()])

    def error(each):
        with torch.autocast(each.device.type, torch.bfloat16):
            return (torch.cat([x.flatten() for x in gradients(each, inputs).values()]) - exact).norm()

    assert 0 < error(model) < 1.2 * error(theirs)
    assert mrope.describe(model).latest_call.startswith(f"computed {count_distinct(tree(model))} of")
