"""Deduplication stands aside wherever someone could tell, and `describe` says why."""

import copy
import types

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForSequenceClassification, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import mrope
from examples import tiny
from tests.integrations.conversations import PAD, Token, inputs_of, padded, turn
from tests.integrations.groups import SPARSE, assert_same_step, counting, prompt_for, training_batch, tree
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    assert_same,
    assert_same_generation,
    cache_of,
    generate,
    gradients,
    patched,
    stock,
    without,
)


def pair(family="qwen3_vl", **settings):
    return patched(family, **settings).train(), stock(family, **settings).train()


def assert_stands_aside(model, theirs, inputs, reason, tokens=None):
    assert_same_step(model, theirs, inputs, tokens or inputs["attention_mask"].numel())
    assert reason in str(mrope.describe(model))


def test_it_can_be_turned_off_and_on_again():
    model, theirs = pair()
    inputs = training_batch(model, tree(model))
    assert_stands_aside(mrope.patch(model, deduplicate=False), theirs, inputs, "deduplicate=False")
    assert mrope.describe(mrope.patch(model)).fast_paths["shared prefixes"].on


@pytest.mark.parametrize("family", SPARSE[:1])
def test_attention_that_is_not_ours(family):
    model, theirs = pair(family)
    assert_stands_aside(model, theirs, training_batch(model, tree(model)), "indexer")


def test_a_batch_with_little_to_save():
    model, theirs = pair("llama")
    rows = [[Token(5), *turn(model, 20, seed=seed)] for seed in range(3)]
    assert_stands_aside(model, theirs, training_batch(model, rows), "too few")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("route", ["call", "forward", "shift_labels", "own forward", "own forward in PEFT"])
def test_a_label_that_is_predicted_from_padding(side, route):
    def own_forward(self, labels, **inputs):
        logits = self.lm_head(self.model(**inputs)[0])
        return types.SimpleNamespace(loss=self.loss_function(logits, labels, logits.shape[-1]))

    def loss(model):
        if route.startswith("own forward"):
            model.forward = types.MethodType(own_forward, model)
        if route.endswith("PEFT"):
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        return (model.forward if route == "forward" else model)(**inputs).loss

    model, theirs = pair()
    inputs = training_batch(model, tree(model), side)
    if route == "shift_labels":
        inputs["shift_labels"] = inputs["input_ids"]
    else:
        inputs["labels"] = inputs["input_ids"].masked_fill(
            (inputs["attention_mask"] == 0) & (side == "left"), -100
        )
    assert_same(loss(model), loss(theirs))
    assert "a label is predicted from a padded position" in mrope.describe(model).latest_call


def test_labels_are_forgotten_after_a_call_that_fails():
    model = patched()
    inputs = training_batch(model, tree(model))
    with pytest.raises(ValueError, match="image"):
        model(**without(inputs, "image_grid_thw") | {"labels": inputs["input_ids"]})
    model(**without(inputs, "labels"))
    assert "every token" not in mrope.describe(model).latest_call


def test_a_forward_that_holds_ours_survives_unpatch():
    model = patched()
    inputs, forward = training_batch(model, tree(model)), model.forward
    model.forward = lambda **inputs: forward(**inputs)
    assert_same(mrope.unpatch(model)(**inputs).loss, stock()(**inputs).loss)


@torch.no_grad()
def test_a_head_that_pools_a_padded_position():
    theirs = AutoModelForSequenceClassification.from_config(tiny.config("qwen3", pad_token_id=1))
    model = mrope.patch(copy.deepcopy(theirs))
    inputs = inputs_of(model, padded(tree(model), "right"))
    assert_same(model(**inputs).logits, theirs(**inputs).logits)


def test_generate_after_padding_on_the_right():
    model, theirs = patched("llama"), stock("llama")
    inputs = inputs_of(model, padded(tree(model), "right"))
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1], device=model.device)[None]
    assert_same_generation(generate(model, inputs), generate(theirs, inputs))


@pytest.mark.parametrize("kind", ["attention", "lora"])
def test_rows_draw_their_own_dropout_and_still_lose_their_padding(kind):
    model = patched(attention_dropout=0.5 * (kind == "attention"))
    if kind == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["up_proj"], lora_dropout=0.5, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    prompt = prompt_for(model)
    inputs = inputs_of(model, padded([prompt, prompt, prompt[:2]]))
    with counting(model) as counts:
        logits = model.train()(**inputs).logits
        assert "dropout" in mrope.describe(model).fast_paths["shared prefixes"].reason
        model.eval()(**inputs)
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)
    assert counts == [2 * len(prompt) + 2, len(prompt)]


def test_neftune_noise_is_drawn_for_each_row():
    from transformers.integrations.neftune import activate_neftune

    model, theirs = (activate_neftune(each, 5.0) and each for each in pair("llama"))
    inputs, results = training_batch(model, tree(model)), []
    for each in (model, theirs):
        torch.manual_seed(0)
        results.append(gradients(each, inputs))
    assert_same(*results)


@pytest.mark.parametrize("key", ["inputs_embeds", "pixel_values"])
def test_an_input_gets_each_rows_own_gradient(key):
    def gradient(model):
        given = dict(inputs)
        if key == "inputs_embeds":
            given[key] = model.get_input_embeddings()(given.pop("input_ids"))
        given[key] = given[key].detach().requires_grad_()
        return torch.autograd.grad(model(**given).loss, given[key])

    model, theirs = pair("llama" if key == "inputs_embeds" else "qwen3_vl")
    inputs = training_batch(model, tree(model))
    assert_same(gradient(model), gradient(theirs))
    assert "a gradient for each row" in mrope.describe(model).latest_call


def test_a_hook_on_the_embedding_gets_each_rows_own_gradient():
    def gradient(model):
        seen = []
        model.get_input_embeddings().register_forward_hook(lambda _, args, output: seen.append(output))
        return torch.autograd.grad(model(**inputs).loss, seen)

    model, theirs = pair()
    inputs = training_batch(model, tree(model))
    assert_same(gradient(model), gradient(theirs))


def test_hidden_states_lie_on_the_way_to_the_loss():
    def gradient(model):
        outputs = model(**inputs, output_hidden_states=True)
        return torch.autograd.grad(outputs.loss, outputs.hidden_states)

    model, theirs = pair()
    inputs = training_batch(model, tree(model))
    assert_same(gradient(model), gradient(theirs))


def test_two_tokens_with_one_embedding_get_their_own_gradients():
    model, theirs = pair("llama")
    for each in (model, theirs):
        each.get_input_embeddings().weight.data[8] = each.get_input_embeddings().weight.data[7]
    rows = [[*turn(model, 6), Token(new), *turn(model, 3)] for new in (7, 8)]
    assert_same_step(model, theirs, training_batch(model, rows), 14)


def test_a_projector_that_starts_at_zero_learns_from_each_image():
    model, theirs = pair("qwen2_vl")
    for each in (model, theirs):
        each.model.visual.merger.mlp[-1].weight.data.zero_()
    text = turn(model, 4)
    rows = [text + turn(model, IMAGE, seed=seed) + text for seed in (1, 2)]
    assert_stands_aside(model, theirs, training_batch(model, rows), "the same features")


@torch.no_grad()
def test_each_row_gets_its_own_adapter():
    peft = pytest.importorskip("peft")

    def logits(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        return model(**inputs_of(model, [turn(model, 9)] * 2), adapter_names=["default", "__base__"]).logits

    assert_same(logits(patched("llama")), logits(stock("llama")))


@pytest.mark.parametrize("path", ["layers.0", "layers.1.mlp.up_proj", "norm", "rotary_emb"])
def test_a_hook_sees_the_batchs_shape(path):
    (model, theirs), shapes = pair(), []
    inputs = training_batch(model, tree(model))
    model.get_decoder().get_submodule(path).register_forward_pre_hook(
        lambda _, x: shapes.append(x[0].shape[:2])
    )
    assert_stands_aside(model, theirs, inputs, f"a hook watches the decoder's {path}")
    assert shapes == [inputs["input_ids"].shape]


class Shifted(nn.Module):
    def forward(self, x):
        return x.roll(1, 1)


@pytest.mark.parametrize("way", ["module", "forward"])
def test_code_that_mixes_tokens(way):
    model, theirs = pair()
    for each in (model, theirs):
        layer = each.get_decoder().layers[0]
        setattr(*(layer, "mlp", Shifted()) if way == "module" else (layer.mlp, "forward", Shifted().forward))
    assert_stands_aside(model, theirs, training_batch(model, tree(model)), "code that we don't know")


def test_a_replaced_attention_function(monkeypatch):
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", halved)
    model, theirs = pair("llama")
    assert_stands_aside(model, theirs, training_batch(model, tree(model)), "attention function")
    assert_packed_like_each_alone(model, theirs)


def test_a_replacement_for_torchs_attention(monkeypatch):
    sdpa = nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda *x, **k: sdpa(*x, **k).flip(2))
    model, theirs = pair("llama")
    assert_stands_aside(model, theirs, training_batch(model, tree(model)), "torch's attention function")


def assert_packed_like_each_alone(model, theirs, **options):
    samples = [tiny.sample(model, length, seed=length) for length in (5, 8)]
    expected = torch.cat([theirs(**sample, **options).logits for sample in samples], dim=1)
    assert_same(model(**mrope.PackingCollator(model.config)(samples), **options).logits, expected)


def test_attention_that_looks_both_ways():
    model, theirs = pair("llama")
    assert_packed_like_each_alone(model, theirs, is_causal=False)
    for each in (model, theirs):
        each.model.layers[0].self_attn.is_causal = False
    rows = [turn(model, 9) + turn(model, 2, seed=seed) for seed in (1, 2)]
    assert_stands_aside(model, theirs, training_batch(model, rows), "not causal")
    assert_packed_like_each_alone(model, theirs)


@torch.no_grad()
def test_attention_weights():
    model, theirs = pair(attention="eager")
    inputs = inputs_of(model, [prompt_for(model)] * 2) | {"output_attentions": True}
    assert_same(model(**inputs).attentions, theirs(**inputs).attentions)
    assert "attention weights" in mrope.describe(model).latest_call


@pytest.mark.parametrize("extra", ["mask", "is_causal", "jump"])
@torch.no_grad()
def test_a_call_that_says_who_sees_whom(extra):
    model, theirs = pair("llama")
    ids = inputs_of(model, [turn(model, 6)] * 2)["input_ids"]
    more = {
        "mask": {"attention_mask": torch.rand(2, 1, 6, 6, device=ids.device).log()},
        "is_causal": {"is_causal": False},
        "jump": {"position_ids": ids.new_tensor([[0, 1, 2, 7, 8, 9]] * 2), "use_cache": False},
    }[extra]
    assert_same(model(ids, **more).logits, theirs(ids, **more).logits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5", {}), ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0})],
)
def test_padding_between_tokens_under_a_state_or_a_window(family, settings):
    model, theirs = pair(family, **settings)
    mrope.patch(theirs, deduplicate=False)  # Stock would count the padding among the positions.
    rows = [[*turn(model, 8), PAD, PAD, *turn(model, 3, seed=seed)] for seed in (1, 2)]
    assert_stands_aside(model, theirs, training_batch(model, rows), "padding between tokens")


@torch.no_grad()
def test_padding_that_enters_a_cached_recurrent_state():
    model, theirs = pair("qwen3_5")
    inputs = inputs_of(model, padded([turn(model, 9), turn(model, 3)], "right"))
    inputs["position_ids"] = torch.arange(9, device=model.device).expand(3, 2, -1)
    assert_same(*(cache_of(each(**inputs)).layers[0].recurrent_states[0] for each in (model, theirs)))


def test_frequencies_that_depend_on_the_length():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    theirs = tiny.model("llama", rope_parameters=rope, max_position_embeddings=8).to(DEVICE)
    model = mrope.patch(copy.deepcopy(theirs))
    rows = [row + [PAD] * 9 for row in tree(model)]
    assert_stands_aside(model, theirs, training_batch(model, rows), "depend on the batch's length")


@torch.no_grad()
def test_a_cache_of_another_class_gets_the_keys_of_padding():
    class Own(DynamicCache):
        pass

    model, theirs = pair("llama")
    inputs = inputs_of(model, padded(tree(model)))
    caches = [cache_of(each(**inputs, past_key_values=Own())) for each in (model, theirs)]
    assert_same(*(cache.layers[0].keys for cache in caches))
