"""However a packed row reaches the model, its samples don't see each other."""

import inspect
import re
from itertools import accumulate

import pytest
import torch

import mrope
from examples import tiny
from tests.integrations.conversations import DISTINCT, right_or_refused, video_or_image
from tests.integrations.models import (
    DEVICE,
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    assert_same,
    cut,
    joined,
    on_variant,
    patched,
    stock,
    without,
)

some_families = pytest.mark.parametrize("family", ["llama", *tiny.VISION_FAMILIES, "qwen3_5"])
both_attentions = pytest.mark.parametrize("attention", ["sdpa", "eager"])

pytestmark = pytest.mark.usefixtures("no_grad")


def samples_for(model):
    if model.config.model_type in tiny.TEXT_FAMILIES:
        scripts = [(9,), (3,), (6,)]
    else:
        scripts = [(2, IMAGE, 3), (3,), (1, video_or_image(model), 2)]
    return [tiny.sample(model, *parts, seed=seed) for seed, parts in enumerate(scripts)]


def each_alone(model, samples):
    return torch.cat([model(**sample).logits for sample in samples], dim=1)


def lengths_of(samples):
    return [sample["input_ids"].shape[1] for sample in samples]


def one_row(samples):
    return without(joined(*samples), "attention_mask")


def assert_packed_by_hand(model, reference):
    samples = samples_for(model)
    row, expected = one_row(samples), each_alone(reference, samples)
    packed = mrope.load(model.config).positions(row, cu_seqlens=[0, *accumulate(lengths_of(samples))])
    assert_same(model(**row, position_ids=packed.for_transformers(), **packed.varlen()).logits, expected)
    assert_same(model(**row, positions=packed).logits, expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_row_packed_with_positions(family):
    assert_packed_by_hand(patched(family), stock(family))


@some_families
def test_a_row_packed_with_positions_under_eager_attention(family):
    assert_packed_by_hand(patched(family, attention="eager"), stock(family))


@pytest.mark.parametrize("variant", ["mrope-i", "circlerope"])
def test_a_row_packed_with_positions_on_another_scheme(variant):
    assert_packed_by_hand(on_variant(variant), on_variant(variant))


@some_families
@both_attentions
@pytest.mark.parametrize("extra", ["use_cache", "attention_mask"])
def test_a_collated_batch_with_a_cache_or_a_mask_of_ones(family, attention, extra):
    model = patched(family, attention=attention)
    samples = samples_for(model)
    batch, expected = mrope.PackingCollator(model.config)(samples), each_alone(stock(family), samples)
    more = {extra: True if extra == "use_cache" else torch.ones_like(batch["input_ids"])}
    with right_or_refused():
        assert_same(model(**{**batch, **more}).logits, expected)


@pytest.mark.parametrize("family", ["llama", *tiny.VISION_FAMILIES])
@both_attentions
def test_a_collated_batch_with_the_callers_own_mask(family, attention):
    model = patched(family, attention=attention)
    samples = samples_for(model)
    batch = mrope.PackingCollator(model.config)(samples)
    within_samples = torch.block_diag(*(torch.ones(length, length) for length in lengths_of(samples)))
    window = within_samples.tril().triu(-2).log()[None, None].to(DEVICE)
    expected = stock(family)(**one_row(samples), position_ids=batch["position_ids"], attention_mask=window)
    with right_or_refused():
        assert_same(model(**batch, attention_mask=window).logits, expected.logits)


@some_families
@pytest.mark.parametrize("form", ["collated", "seq_lengths"])
def test_a_sample_that_is_packed_already_keeps_its_bounds(family, form):
    model = patched(family)
    collate, samples = mrope.PackingCollator(model.config), samples_for(model)
    if form == "collated":
        packed = collate(samples[:2])
    else:
        packed = one_row(samples[:2]) | {"seq_lengths": lengths_of(samples[:2])}
    batch = collate([packed, samples[2]])
    assert batch["cu_seq_lens_q"].tolist() == [0, *accumulate(lengths_of(samples))]
    assert torch.equal(batch["labels"], collate(samples)["labels"])
    assert_same(model(**batch).logits, each_alone(stock(family), samples))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
@pytest.mark.parametrize("key", ["assistant_masks", "completion_mask"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_only_marked_tokens_are_targets(family, key, side):
    model = stock(family)
    samples, expected = samples_for(model), []
    for index, sample in enumerate(samples):
        ids = sample["input_ids"][0].tolist()
        expected += [-100] * (len(ids) - 2) + ids[-2:]
        sample[key] = torch.tensor([[0] * (len(ids) - 2) + [1, 1]], device=DEVICE)
        for name in sample.keys() & {key, *tiny.BY_TOKEN}:
            sample[name] = torch.nn.functional.pad(sample[name], (index, 0) if side == "left" else (0, index))
    assert mrope.PackingCollator(model.config)(samples)["labels"].tolist() == [expected]


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("bounds", ["in the ids alone", "cu_seq_lens"])
def test_a_padding_free_row_with_flat_position_ids(family, bounds):
    model = patched(family)
    samples = samples_for(model)
    lengths, expected = lengths_of(samples), each_alone(stock(family), samples)
    inputs = one_row(samples) | {
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE)
    }
    if bounds == "cu_seq_lens":
        ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
        inputs |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        inputs |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    with right_or_refused():
        assert_same(model(**inputs, use_cache=False).logits, expected)


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "qwen3_vl"])
def test_a_compiled_layer_needs_one_graph_for_any_number_of_samples(family):
    torch.compiler.reset()
    model, graphs = patched(family), []
    layer = model.get_decoder().layers[0]
    layer.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    for count in range(2, 7):
        samples = [tiny.sample(model, 5 + 2 * seed, seed=seed) for seed in range(count)]
        with torch.enable_grad():
            logits = model(**mrope.PackingCollator(model.config)(samples)).logits
        assert_same(logits, each_alone(stock(family), samples))
    assert len(graphs) == 1


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
@pytest.mark.parametrize("grid", [TALL_IMAGE, VIDEO], ids=["image", "video"])
def test_the_collator_advises_only_arguments_that_it_has(family, grid):
    model = stock(family)
    with pytest.raises(ValueError, match=r"samples\[0\]") as refusal:
        mrope.PackingCollator(model.config)([cut(tiny.sample(model, 2, grid), slice(-4))])
    advised = set(re.findall(r"(\w+)=True", str(refusal.value)))
    assert advised <= set(inspect.signature(mrope.PackingCollator).parameters)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_recurrent_layer_whose_forward_is_replaced_after_patch(family):
    model, theirs = patched(family), stock(family)
    layer, samples = model.get_decoder().layers[0].linear_attn, samples_for(model)
    forward = type(theirs.get_decoder().layers[0].linear_attn).forward
    named = inspect.signature(forward).parameters

    def kernel(*args, **kwargs):
        return forward(layer, *args, **{key: value for key, value in kwargs.items() if key in named})

    layer.forward = kernel
    batch, expected = mrope.PackingCollator(model.config)(samples), each_alone(theirs, samples)
    with right_or_refused():
        assert_same(model(**batch).logits, expected)
