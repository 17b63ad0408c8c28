"""A scheme stays with its checkpoint, which nothing else can load."""

import copy
import pickle

import pytest
import torch
import transformers

import mrope
from examples import tiny
from mrope.integrations import from_pretrained
from tests.integrations.models import DEVICE, IMAGE, labelled, on_variant, patched, stock, whole_omni

NOTICE = r"mrope\.integrations\.from_pretrained"


def logits(model):
    # Of a copy: loaded weights lie unaligned in their file, which can move the last bit of a product.
    model = copy.deepcopy(getattr(model, "thinker", model)).to(DEVICE).eval()
    parts = (9,) if model.config.model_type in tiny.TEXT_FAMILIES else (2, IMAGE, 3)
    return model(**tiny.sample(model, *parts)).logits


def lora(peft):
    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)


@pytest.fixture
def base(tmp_path):
    """A stock model that knows where its checkpoint is, as adapters need."""
    stock().save_pretrained(tmp_path / "base")
    return transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base").to(DEVICE)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_loads_back_the_same_and_transformers_alone_fails(family, tmp_path):
    is_text = family in tiny.TEXT_FAMILIES
    if is_text:
        model = mrope.patch(stock(family), scheme=mrope.Scheme(mrope.Spec.plain(16, pairing="adjacent")))
    else:
        model = on_variant("circlerope", family)
    model.save_pretrained(tmp_path)
    assert mrope.load(tmp_path) == mrope.load(model.config) != mrope.load(stock(family).config)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))

    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    loaders = [auto, type(stock(family))] + [transformers.AutoModelForCausalLM] * family.startswith("qwen3_5")
    for loader in loaders:
        with pytest.raises((KeyError, ValueError), match=NOTICE):
            loader.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_the_whole_omni_model_and_its_thinker_both_keep_the_scheme(family, tmp_path):
    whole = whole_omni(family)
    mrope.patch(whole, scheme=mrope.load(whole.config).variant("hope"))
    for name, model in (("whole", whole), ("thinker", whole.thinker)):
        model.save_pretrained(tmp_path / name)
        torch.save({}, tmp_path / name / "spk_dict.pt")  # Qwen2.5-Omni insists on its voices.
        assert torch.equal(logits(from_pretrained(tmp_path / name)), logits(whole))
    for kind in (type(whole), type(whole.thinker)):
        with pytest.raises(KeyError, match=NOTICE):
            kind.from_pretrained(tmp_path / "whole")


def test_a_tower_on_another_scheme_cannot_be_loaded_alone(tmp_path):
    model = stock()
    mrope.patch(model, scheme=mrope.load(model.config).replace(vision=mrope.Spec.axial(24, base=50)))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match=NOTICE):
        transformers.Qwen3VLVisionModel.from_pretrained(tmp_path)


def test_options_reach_transformers_and_a_loaded_model_saves_its_scheme_again(tmp_path):
    model = on_variant("hope")
    model.save_pretrained(tmp_path / "first")
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "output_hidden_states": True}
    loaded = from_pretrained(tmp_path, subfolder="first", **options)
    config = loaded.config
    assert [loaded.dtype, config.text_config._attn_implementation, config.output_hidden_states] == [
        *options.values()
    ]
    loaded.save_pretrained(tmp_path / "second")
    assert mrope.load(tmp_path / "second") == mrope.load(model.config)


def test_a_stock_checkpoint_loads_patched_and_an_unpatched_model_saves_one(tmp_path, forbid_stock_rotation):
    with pytest.warns(UserWarning, match="stock scheme"):
        mrope.unpatch(on_variant("hope")).save_pretrained(tmp_path / "ours")
    stock().save_pretrained(tmp_path / "theirs")
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "theirs/config.json").read_text()
    loaded, expected = from_pretrained(tmp_path / "ours"), logits(patched())
    forbid_stock_rotation(loaded)
    assert torch.equal(logits(loaded), expected)


def test_copies_keep_the_scheme_and_its_config_builds_no_stock_model():
    model = on_variant("hope")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))
        assert mrope.load(twin.config) == mrope.load(model.config)
    with pytest.raises(KeyError, match=NOTICE):
        transformers.AutoModelForImageTextToText.from_config(model.config)


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_trainers_checkpoints_hold_the_scheme_and_resume(with_lora, base, tmp_path):
    peft = pytest.importorskip("peft")

    def train(resume):
        model = mrope.patch(copy.deepcopy(base), scheme=mrope.load(base.config).variant("circlerope"))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora(peft)) if with_lora else model
        samples = [labelled(tiny.sample(base, 2, IMAGE, 3, seed=seed)) for seed in range(2)]
        samples = [{key: value.cpu() for key, value in sample.items()} for sample in samples]
        options = {"max_steps": 2, "save_steps": 1, "optim": "sgd", "learning_rate": 0.1}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", **options)
        transformers.Trainer(model, arguments, mrope.PackingCollator(model.config), samples).train(resume)
        return logits(model)

    expected = train(None)
    assert torch.equal(logits(from_pretrained(tmp_path / "checkpoint-2")), expected)
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-1")), expected)
    with pytest.raises((KeyError, ValueError), match=NOTICE):
        type(base).from_pretrained(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("way", ["patch first", "adapt first", "add_adapter"])
def test_an_adapter_holds_the_scheme(way, base, tmp_path):
    peft = pytest.importorskip("peft")
    scheme, shared, folder = mrope.load(base.config).variant("hope"), lora(peft), tmp_path / "adapter"
    other = peft.get_peft_model(copy.deepcopy(base), shared)
    if way == "adapt first":
        model = mrope.patch(peft.get_peft_model(base, shared), scheme=scheme)
    elif way == "patch first":
        model = peft.get_peft_model(mrope.patch(base, scheme=scheme), shared)
    else:
        model = mrope.patch(base, scheme=scheme)
        model.add_adapter(shared)
    model.save_pretrained(folder)
    assert torch.equal(logits(from_pretrained(folder)), logits(model))
    for load in (
        lambda: peft.PeftModel.from_pretrained(stock(), folder),
        lambda: transformers.AutoModelForImageTextToText.from_pretrained(folder),
        lambda: stock().load_adapter(str(folder)),
    ):
        with pytest.raises((KeyError, ValueError), match=NOTICE):
            load()

    with pytest.warns(UserWarning, match="stock scheme"):
        mrope.unpatch(model)
    for plain in (model, other):
        plain.save_pretrained(folder)
        assert torch.equal(logits(peft.PeftModel.from_pretrained(stock(), folder)), logits(plain))


def test_a_merged_adapter_and_one_on_top_of_it_keep_the_scheme(tmp_path):
    peft = pytest.importorskip("peft")
    merged = peft.get_peft_model(on_variant("hope"), lora(peft)).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    model = from_pretrained(tmp_path / "merged")
    assert torch.equal(logits(model), logits(merged))
    model = peft.get_peft_model(model, lora(peft))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(from_pretrained(tmp_path / "adapter")), logits(model))

    mrope.patch(model, scheme=mrope.load(stock().config)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"must hold a scheme, as its base .* does"):
        from_pretrained(tmp_path / "adapter")


def test_what_is_no_checkpoint_is_refused(tmp_path):
    with pytest.raises(ValueError, match="path must be a folder or a hub id; got int"):
        from_pretrained(3)
    with pytest.raises(ValueError, match="got config"):
        from_pretrained(tmp_path, config=None)
    tiny.config("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="name a class of transformers; got None"):
        from_pretrained(tmp_path)
    peft = pytest.importorskip("peft")
    peft.get_peft_model(on_variant("hope"), lora(peft)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="must name its base_model_name_or_path"):
        from_pretrained(tmp_path / "adapter")


def test_an_adapter_holds_a_scheme_that_was_written_into_the_config_after_loading(base, tmp_path):
    peft = pytest.importorskip("peft")
    base.config.text_config.rope_parameters["rope_theta"] = 7.0
    model = peft.get_peft_model(mrope.patch(base, mrope.load(base.config)), lora(peft))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(from_pretrained(tmp_path / "adapter")), logits(model))


def test_a_tower_that_peft_has_copied_to_train_it_is_patched(base, forbid_stock_rotation):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["visual"]))
    inputs = tiny.sample(base, 2, IMAGE, 3)
    expected = model(**inputs).logits
    forbid_stock_rotation(mrope.patch(model))
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=3e-5)
