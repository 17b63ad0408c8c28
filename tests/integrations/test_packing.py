"""Packed training equals unpacked training."""

import numpy as np
import pytest
import torch

import mrope
from examples import tiny
from tests.integrations.models import (
    DEVICE,
    FAMILIES,
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    assert_same,
    cut,
    gradients,
    labelled,
    patched,
    stock,
    without,
)


def mixed_samples(model):
    if model.config.model_type in tiny.TEXT_FAMILIES:
        scripts = [(9,), (2,), (14,)]
    else:
        scripts = [(2, IMAGE, 3), (4,), (1, VIDEO, 2, TALL_IMAGE, 2), (3, (3, 4, 6), 1)]
    return [labelled(tiny.sample(model, *parts, seed=seed)) for seed, parts in enumerate(scripts)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_loss_and_gradients_equal_the_unpacked_ones(family, attention):
    model = patched(family, attention=attention).train()
    samples = mixed_samples(model)
    packed = mrope.PackingCollator(model.config)(samples)
    expected = gradients(model, tiny.batch(samples, "right"))
    assert_same(gradients(model, packed), expected)
    assert_same(gradients(stock(family, attention=attention).train(), packed), expected)
    model.gradient_checkpointing_enable()
    assert_same(gradients(model, packed), expected)


def test_a_sliding_window_holds_inside_packed_samples():
    model = patched("qwen2_5_vl", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    samples = mixed_samples(model)
    expected = torch.cat([model(**sample).logits for sample in samples], dim=1)
    assert_same(model(**mrope.PackingCollator(model.config)(samples)).logits, expected)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_no_sample_sees_or_predicts_another(family):
    model = patched(family)
    collate, text = mrope.PackingCollator(model.config), tiny.sample(model, 3)
    packed, edited = (collate([tiny.sample(model, 1, IMAGE, 1, seed=seed), text]) for seed in (1, 2))
    assert packed["position_ids"][:, 0].tolist() == [
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2],
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 0, 1, 2],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 0, 1, 2],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 0, 1, 2],
    ]
    assert packed["cu_seq_lens_q"].tolist() == [0, 10, 13]
    assert (packed["labels"][0] != -100).nonzero().flatten().tolist() == [1, 8, 9, 11, 12]
    before, after = model(**packed).logits, model(**edited).logits
    assert torch.equal(before[:, 10:], after[:, 10:])
    assert not torch.allclose(before[:, :10], after[:, :10])


def test_a_sample_may_end_on_an_image_and_the_next_begin_with_one():
    model = patched()
    samples = [tiny.sample(model, 2, IMAGE), tiny.sample(model, TALL_IMAGE, 2)]
    samples = [cut(samples[0], slice(-1)), cut(samples[1], slice(1, None))]
    expected = torch.cat([model(**sample).logits for sample in samples], dim=1)
    assert_same(model(**mrope.PackingCollator(model.config)(samples)).logits, expected)


def test_samples_come_in_any_form_and_stay_unchanged():
    model = patched("qwen2_5_vl")
    collate, samples = mrope.PackingCollator(mrope.load(model.config)), mixed_samples(model)
    samples = [{key: value.cpu() for key, value in sample.items()} for sample in samples]
    before = [{key: value.clone() for key, value in sample.items()} for sample in samples]
    expected = collate(samples)
    assert_same(samples, before)
    reshaped = [
        {key: value.squeeze(0) for key, value in samples[0].items()},
        {key: value[:1] for key, value in tiny.batch([samples[1], samples[0]]).items() if "_ids" in key}
        | {key: tiny.batch([samples[1], samples[0]])[key][0] for key in ("attention_mask", "labels")},
        {key: value.tolist() for key, value in without(samples[2], "mm_token_type_ids").items()},
        {key: np.asarray(value) for key, value in samples[3].items()},
    ]
    assert_same(without(collate(reshaped), "segments"), without(expected, "segments"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: without(s, "input_ids"), "a mapping with input_ids"),
        (lambda s: s | {"labels": s["input_ids"][:, 1:]}, r"labels must have shape \[10\] or \[1, 10\]"),
        (lambda s: tiny.batch([s, s]), r"input_ids must have shape .*; got \[2, 10\]"),
        (lambda s: s | {"input_ids": s["input_ids"].float()}, "input_ids must hold integers"),
        (lambda s: s | {"labels": "text"}, "labels must be an array"),
        (lambda s: s | {"attention_mask": 0 * s["attention_mask"]}, "at least one token"),
        (lambda s: without(s, "image_grid_thw"), "6 tokens found, 0 expected"),
        (lambda s: without(s, "pixel_values"), "each of the 24 patches in image_grid_thw; got 0"),
    ],
)
def test_a_bad_sample_is_named(spoil, message):
    model = stock()
    sample = tiny.sample(model, 1, IMAGE, 1)
    with pytest.raises(ValueError, match=rf"samples\[1\]: .*{message}"):
        mrope.PackingCollator(model.config)([sample, spoil(sample)])


@pytest.mark.parametrize("key", ["image_grid_thw", "second_per_grid_ts"])
def test_a_sample_takes_nothing_from_its_neighbour(key):
    model = stock("qwen2_5_vl")
    sample = tiny.sample(model, 1, IMAGE, 1, VIDEO)
    samples = [without(sample, key), sample | {key: torch.cat([sample[key]] * 2)}]
    with pytest.raises(ValueError, match=r"samples\[[01]\]"):
        mrope.PackingCollator(model.config)(samples)


def test_no_samples_are_refused():
    with pytest.raises(ValueError, match=r"at least one processor output; got \[\]"):
        mrope.PackingCollator("qwen3-vl")([])


def test_the_trainer_takes_the_same_steps_packed_as_padded(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def train(model, collator):
        samples = [{key: value.cpu() for key, value in sample.items()} for sample in mixed_samples(model)]
        options = {"max_steps": 2, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.1}
        arguments = TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", save_strategy="no", **options)
        trainer = Trainer(model, arguments, collator, samples)
        trainer.train()
        return model.state_dict(), trainer.evaluate(samples)["eval_loss"]

    expected = train(patched("qwen2_5_vl"), lambda samples: tiny.batch(samples, "right"))
    model = patched("qwen2_5_vl")
    assert_same(train(model, mrope.PackingCollator(model.config)), expected)
    assert not torch.equal(model.lm_head.weight, stock("qwen2_5_vl").lm_head.weight)


@pytest.mark.parametrize(
    ("family", "parts"), [("llama", (5,)), ("qwen3_vl", (5,)), ("qwen3_vl", (1, IMAGE, 2))]
)
def test_a_batch_that_accelerate_cut_up_is_refused_with_the_remedy(tmp_path, family, parts):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    model = patched(family, attention="eager")
    samples = [tiny.sample(stock(family).cpu(), *parts, seed=seed) for seed in range(3)]
    collate = mrope.PackingCollator(model.config)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    def loss(dataset, model=model, collate=collate, **options):
        arguments = TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", **options)
        return Trainer(model, arguments, collate).evaluate(dataset)["eval_loss"]

    with pytest.raises(ValueError, match="'dispatch_batches': False"):
        loss(Stream(), collate=lambda samples: {**collate(samples)})
    with pytest.raises(ValueError, match="'dispatch_batches': False"):
        loss(Stream(), model=stock(family))
    assert loss(Stream(), accelerator_config={"dispatch_batches": False}) == loss(samples)


def flat_row(model, starts):
    samples = [tiny.sample(model, length, seed=length)["input_ids"] for length in (5, 1, 7)]
    ids = [
        torch.arange(x.shape[1], device=DEVICE)[None] + start
        for x, start in zip(samples, starts, strict=True)
    ]
    expected = torch.cat([model(x).logits for x in samples], dim=1)
    return {"input_ids": torch.cat(samples, dim=1), "position_ids": torch.cat(ids, dim=1)}, expected


@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl", "qwen3_5"])
@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 0, 50)])
def test_flat_ids_that_begin_again_are_packed_samples(family, starts):
    model = patched(family)
    row, expected = flat_row(model, starts)
    assert_same(model(**row).logits, expected)


def test_a_decoder_layer_that_drops_unknown_arguments_lets_no_sample_leak():
    model = patched("qwen3")
    row, expected = flat_row(model, (0, 0, 0))
    for layer in model.model.layers:
        kept, forward = ("attention_mask", "position_embeddings"), layer.forward
        layer.forward = lambda x, kept=kept, forward=forward, **rest: forward(x, **{k: rest[k] for k in kept})
    assert_same(model(**row).logits, expected)
    assert "decoder layer" in mrope.describe(model).fast_paths["packed attention"].reason


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
def test_a_compiled_model_needs_no_graph_for_each_number_of_samples(family):
    torch.compiler.reset()
    model, graphs = patched(family), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for count in range(2, 6):
        samples = [tiny.sample(model, 3 + index, seed=index) for index in range(count)]
        expected = torch.cat([model(**sample).logits for sample in samples], dim=1)
        assert_same(compiled(**mrope.PackingCollator(model.config)(samples)).logits, expected)
    assert len(graphs) <= 2  # The second has dynamic sizes.
