"""A model on another scheme than its own."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope import Layout, Spec
from tests.integrations.models import (
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    as_text,
    assert_same,
    assert_same_generation,
    cache_of,
    cut,
    feed,
    full_prefill,
    generate,
    gradients,
    joined,
    labelled,
    mixed_batch,
    on_variant,
    patched,
    stock,
    structure,
    whole_omni,
)

LAYOUTS = {
    "own": None,
    "diagonal": Layout.diagonal(time_step=0.5),
    "v2pe": Layout.v2pe(step=1 / 16),
    "circle": Layout.circle(),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def on_layout(layout, family="qwen2_vl", **settings):
    model = stock(family, **settings)
    return mrope.patch(model, scheme=mrope.load(model.config).replace(layout=layout))


def turn_by(rotary, spec, ids_of):
    """Make a stock rotary module return the cos and sin of `spec`, worked out here in float64."""

    def cos_and_sin(x, position_ids):
        ids = ids_of(position_ids).double()[list(spec.axes)].movedim(0, -1)
        angles = ids * ids.new_tensor(spec.frequencies)
        return tuple(torch.cat([half, half], dim=-1).float() for half in (angles.cos(), angles.sin()))

    rotary.forward = cos_and_sin


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5"])
@pytest.mark.parametrize("name", ["v2pe", "mrope-i", "hope", "circlerope"])
def test_it_equals_the_stock_model_fed_the_schemes_angles(family, name):
    theirs = stock(family)
    scheme = mrope.load(theirs.config).variant(name).replace(vision=Spec.axial(24, order="wh", base=50))
    ours, inputs = mrope.patch(stock(family), scheme=scheme), labelled(mixed_batch(theirs))
    assert (ours(**inputs).logits - theirs(**inputs).logits).abs().max() > 0.01

    tower = theirs.model.visual
    turn_by(theirs.get_decoder().rotary_emb, scheme.text, lambda _: scheme.positions(inputs).ids)
    turn_by(
        getattr(tower, "rotary_pos_emb", None) or tower.rotary_emb,
        scheme.vision,
        lambda ids: ids.T[[0, 0, 1]],
    )
    assert_same(ours(**inputs).logits, theirs(**inputs).logits)
    assert_same(gradients(ours, inputs), gradients(theirs, inputs))


def test_a_text_model_equals_a_stock_one_with_that_base():
    ours = mrope.patch(stock("qwen3"), scheme=mrope.Scheme(Spec.plain(16, base=7)))
    inputs = mixed_batch(ours)
    assert_same_generation(generate(ours, inputs), generate(stock("qwen3", base=7.0), inputs))


@every_layout
@pytest.mark.parametrize("ends_in_video", [False, True])
@pytest.mark.parametrize("way", ["greedy", "static cache", "no cache", "assisted"])
@torch.no_grad()
def test_generate_resumes_at_the_rules_next_position(layout, ends_in_video, way):
    model = on_layout(layout)
    prompt = cut(tiny.sample(model, 2, IMAGE, 1, VIDEO), slice(-1 if ends_in_video else None))
    options = {
        "greedy": {},
        "static cache": {"past_key_values": transformers.StaticCache(model.config, max_cache_len=96)},
        "no cache": {"use_cache": False},
        "assisted": {"assistant_model": patched("qwen2_vl")},
    }[way]
    result = generate(model, prompt, **options)
    answer = as_text(result.sequences[:, -4:])
    assert_same(torch.stack(result.logits, 1), model(**joined(prompt, answer)).logits[:, -5:-1])
    if way != "no cache":
        then = joined(cut(answer, slice(-1, None)), tiny.sample(model, TALL_IMAGE, 2))
        expected = full_prefill(model, prompt, cut(answer, slice(-1)), then)
        assert_same(feed(model, cache_of(result), then), expected)


@every_layout
@torch.no_grad()
def test_beams_resume_each_row_at_its_own_position(layout):
    model = on_layout(layout)
    rows = [cut(tiny.sample(model, 2, TALL_IMAGE), slice(-1)), tiny.sample(model, 1, VIDEO, 1)]
    result = generate(model, tiny.batch(rows), num_beams=2, output_scores=True, length_penalty=0)
    for row, tokens, score in zip(rows, result.sequences[:, -4:], result.sequences_scores, strict=True):
        chances = model(**joined(row, as_text(tokens[None]))).logits[0, -5:-1].log_softmax(1)
        assert_same(chances.gather(1, tokens[:, None]).sum(), score)


@every_layout
@torch.no_grad()
def test_a_stream_of_frames_without_end_markers_equals_a_prefill(layout):
    model = on_layout(layout, num_hidden_layers=1)
    cache, prompt = mrope.StreamingCache(model, 2), tiny.sample(model, 1, IMAGE, 2)
    frames = [cut(tiny.sample(model, 1, grid), slice(-1)) for grid in [VIDEO, TALL_IMAGE, IMAGE] * 2]
    feed(model, cache, prompt)
    for index, frame in enumerate(frames):
        cache.start_frame()
        assert_same(feed(model, cache, frame), full_prefill(model, prompt, *frames[: index + 1][-2:]))


def test_a_stream_refuses_schemes_under_which_keys_cannot_move():
    with pytest.raises(ValueError, match=r"moves all three axes .*; got Layout\.reset"):
        mrope.StreamingCache(on_layout(Layout.reset()), 2)
    model = tiny.model("qwen3_vl", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="got a scaling that depends on length"):
        mrope.StreamingCache(mrope.patch(model), 2)


@pytest.mark.parametrize("name", ["circlerope", "mhrope"])
def test_packing_follows_the_scheme_and_a_stale_collator_is_refused(name):
    model = stock("qwen2_5_vl", num_key_value_heads=4)
    stale, settings = mrope.PackingCollator(model.config), {"kv_heads": 4} if name == "mhrope" else {}
    mrope.patch(model, scheme=mrope.load(model.config).variant(name, **settings))
    samples = [labelled(tiny.sample(model, 2, grid, 2)) for grid in (IMAGE, VIDEO)]
    packed = mrope.PackingCollator(model.config)(samples)
    assert_same(gradients(model, packed), gradients(model, tiny.batch(samples, "right")))
    with pytest.raises(
        ValueError, match=r"collator must place tokens as the model does.*; got its own layout"
    ):
        model(**stale(samples))


def test_patching_again_keeps_changes_or_drops_the_scheme():
    model = stock()
    inputs, own, before, config = mixed_batch(model), mrope.load(model.config), structure(model), model.config
    plain = patched()(**inputs).logits
    for name in ("hope", "circlerope"):
        expected = on_variant(name)(**inputs).logits
        assert torch.equal(mrope.patch(model, scheme=own.variant(name))(**inputs).logits, expected)
        assert torch.equal(mrope.patch(model)(**inputs).logits, expected)
        assert mrope.load(model.config) == own.variant(name)
    assert torch.equal(mrope.patch(model, scheme=own)(**inputs).logits, plain)
    assert model.config == config

    mrope.patch(model, scheme=own.variant("hope"))
    with pytest.warns(UserWarning, match="goes back to its stock scheme"):
        mrope.unpatch(model)
    assert (structure(model), model.config) == (before, config)
    assert torch.equal(model(**inputs).logits, stock()(**inputs).logits)


def test_an_instance_that_shares_the_config_is_untouched():
    model = stock()
    other, before = type(model)(model.config), model.config.to_dict()
    mrope.patch(model, scheme=mrope.load(model.config).variant("hope"))
    assert other.config.to_dict() == before
    assert model.model.config is model.config
    assert model.get_decoder().layers[0].self_attn.config is model.config.text_config


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_vl", lambda s: s.text, "scheme must be a Scheme.*; got Spec"),
        (
            "qwen3_vl",
            lambda s: s.replace(text=Spec.plain(32)),
            r"text\.head_dim must be the model's, 16; got 32",
        ),
        ("qwen3_vl", lambda s: s.replace(text=Spec.by_head(16, "thw")), "model's 2 KV heads; got 'thw'"),
        ("qwen3_vl", lambda s: s.replace(vision=Spec.axial(16)), r"vision\.head_dim .* 24; got 16"),
        ("qwen3_vl", lambda s: s.replace(vision=Spec.cyclic(24)), "must read the axes 'hw'; got 'thw'"),
        ("qwen3_vl", lambda s: s.replace(vision=None), r"scheme\.vision must be given"),
        ("qwen3_vl", lambda s: s.replace(rule=None), r"scheme\.rule must be given"),
        ("qwen3_vl", lambda s: s.replace(rule=replace(s.rule, merge_size=1)), "merge_size .* 2; got 1"),
        ("qwen3_vl", lambda s: s.replace(rule=replace(s.rule, image_token_id=5)), "image_token_id .*; got 5"),
        ("qwen3_vl", lambda s: s.replace(rule=replace(s.rule, video_time="frames")), "; got 'frames'"),
        ("cosmos3_edge", lambda s: s.replace(vision=Spec.axial(24)), r"scheme\.vision must be None"),
        ("llama", lambda s: s.replace(rule=mrope.load("qwen3-vl").rule), r"scheme\.rule must be None"),
    ],
)
def test_a_scheme_that_does_not_fit_is_refused_unchanged(family, change, message):
    for model in (stock(family), patched(family)):
        before = structure(model), model.config.to_dict()
        with pytest.raises(ValueError, match=message):
            mrope.patch(model, scheme=change(mrope.load(model.config)))
        assert (structure(model), model.config.to_dict()) == before


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_omni"])
@pytest.mark.parametrize("then", ["patch", "unpatch"])
def test_a_model_whose_part_alone_is_on_another_scheme_is_not_saved(family, then, tmp_path):
    peft = pytest.importorskip("peft")
    whole = whole_omni(family) if "omni" in family else stock(family)
    head = getattr(whole, "thinker", whole)
    inputs, part = mixed_batch(head), head.model if head is whole else head
    mrope.patch(part, "hope")
    expected = generate(on_variant("hope", family), inputs)
    assert_same_generation(generate(head, inputs), expected)
    adapted = peft.get_peft_model(copy.deepcopy(whole), peft.LoraConfig(target_modules=["q_proj"]))
    for use in (whole.save_pretrained, adapted.save_pretrained, lambda _: mrope.patch(whole)):
        with pytest.raises(ValueError, match="must be on the scheme of its part"):
            use(tmp_path)
    assert list(tmp_path.iterdir()) == []

    if then == "patch":
        mrope.patch(whole, mrope.describe(whole).scheme)
    else:
        with pytest.warns(UserWarning, match="stock scheme"):
            mrope.unpatch(whole)
        expected = generate(stock(family), inputs)
    whole.save_pretrained(tmp_path)
    assert mrope.load(tmp_path) == mrope.load(part.config) == mrope.describe(whole).scheme
    assert bool(mrope.describe(whole).differences) == (then == "patch")
    assert_same_generation(generate(head, inputs), expected)


def test_a_part_of_a_patched_model_keeps_the_scheme_of_the_whole():
    model, omni = on_variant("v2pe"), mrope.patch(whole_omni("qwen2_5_omni"), "v2pe")
    for whole, part in ((model, model.model), (omni, omni.thinker)):
        before = structure(whole)
        assert mrope.patch(part) is part
        for change in (mrope.unpatch, lambda each: mrope.patch(each, "mrope-i")):
            with pytest.raises(ValueError, match="must be the whole"):
                change(part)
        assert structure(whole) == before


def test_a_model_without_a_head_leaves_a_config_that_it_shares_alone():
    config = tiny.config("qwen3_vl")
    ours, other = (transformers.AutoModel.from_config(config) for _ in range(2))
    own = mrope.load(config)
    assert mrope.load(mrope.patch(ours, "hope").config) == own.variant("hope")
    assert mrope.load(other.config) == own
