"""TRL's trainers on a small Qwen-VL with a real processor and images."""

import math
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mrope
from examples import tiny
from mrope.integrations import from_pretrained
from tests.integrations.models import DEVICE, assert_same

trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
pytestmark = pytest.mark.hub

# Sizes of the images, the question, the better answer and the worse.
EXAMPLES = [
    ([(96, 64)], "What is this?", "It is noise in many colours.", "A cat."),
    ([(64, 160), (64, 64)], "And what do these two show?", "Noise.", "They show two small dogs."),
]


@pytest.fixture(scope="module")
def processor():
    processor = tiny.processor()
    processor.chat_template = tiny.CHAT_TEMPLATE
    processor.image_processor.size = type(processor.image_processor.size)(
        shortest_edge=32**2, longest_edge=160**2
    )
    return processor


@pytest.fixture(scope="module")
def base(processor, tmp_path_factory):
    """A stock checkpoint. TRL builds its reference model from the path that the policy was loaded from."""
    folder, sizes = tmp_path_factory.mktemp("base"), {"hidden_size": 32, "num_attention_heads": 2}
    model = tiny.model("qwen3_vl", **sizes, vocab_size=len(processor.tokenizer), vision={"patch_size": 16})
    model.save_pretrained(folder)
    return str(folder)


def stock(base):
    return transformers.AutoModelForImageTextToText.from_pretrained(base)


def examples(*answers, with_text_alone=False):
    """`answers` name the columns of the better answer and the worse."""
    random, rows = np.random.default_rng(0), []
    for sizes, question, *texts in EXAMPLES + [([], "Two and two?", "Four.")] * with_text_alone:
        images = [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in sizes]
        row = {
            key: [{"role": "assistant", "content": text}] for key, text in zip(answers, texts, strict=False)
        }
        rows.append({"images": images, "prompt": [{"role": "user", "content": question}], **row})
    return rows


def make_trainer(method, model, processor, folder, rows=None, **options):
    settings = {"per_device_train_batch_size": 3, "max_length": None}
    if method == "GRPO":
        settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
        settings |= {"beta": 0.1}
        options["reward_funcs"] = lambda completion_ids, **_: [ids[0] % 97 / 97 for ids in completion_ids]
    arguments = getattr(trl, f"{method}Config")(
        str(folder),
        **settings,
        **{"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.1, "bf16": False},
        **{"use_cpu": DEVICE == "cpu", "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[method]
    dataset = datasets.Dataset.from_list(rows or examples(*answers))
    torch.manual_seed(0)
    return getattr(trl, f"{method}Trainer")(
        model=model, args=arguments, train_dataset=dataset, processing_class=processor, **options
    )


def train(*args, **options):
    """The log of two steps."""
    trainer = make_trainer(*args, **options)
    trainer.train()
    return trainer.state.log_history[:2]


def assert_same_steps(actual, expected):
    assert expected[0]["grad_norm"] > 0
    keys = expected[0].keys() & {"loss", "grad_norm", "kl", "reward"}
    assert_same(*([{key: step[key] for key in keys} for step in log] for log in (actual, expected)))


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_a_patched_model_takes_the_steps_of_a_stock_one(method, base, processor, tmp_path):
    expected = train(method, stock(base), processor, tmp_path)
    assert_same_steps(train(method, mrope.patch(stock(base)), processor, tmp_path), expected)


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_the_policy_and_its_reference_compute_a_prompt_once(method, base, processor, tmp_path):
    assert not mrope.describe(make_trainer(method, stock(base), processor, tmp_path).ref_model).patched
    trainer = make_trainer(method, mrope.patch(stock(base)), processor, tmp_path)
    trainer.train()
    for model in (trainer.model, trainer.ref_model):
        computed, given = re.fullmatch(
            r"computed (\d+) of (\d+) tokens", mrope.describe(model).latest_call
        ).groups()
        assert int(computed) < 0.65 * int(given)


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@pytest.mark.parametrize("source", ["patched", "saved"])
@pytest.mark.parametrize("with_lora", [False, True], ids=["whole", "lora"])
def test_the_reference_model_is_on_the_policys_scheme(method, source, with_lora, base, processor, tmp_path):
    model = stock(base)
    scheme = mrope.load(model.config).variant("videorope")
    mrope.patch(model, scheme)
    if source == "saved":
        model.save_pretrained(tmp_path / "converted")
        model = from_pretrained(tmp_path / "converted")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"]) if with_lora else None
    first, second = train(method, model, processor, tmp_path, peft_config=lora)
    key, expected = ("loss", math.log(2)) if method == "DPO" else ("kl", 0)
    assert first[key] == pytest.approx(expected, abs=1e-5 if method == "DPO" else 1e-9)
    assert second[key] != first[key]  # The reference stays behind, so it is not the policy itself.
    assert mrope.load(model.config) == scheme


def vision_collator(processor, **options):
    return trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor, **options)


@pytest.mark.parametrize("variant", [None, "mrope-i"])
def test_packing_behind_the_vision_collator_takes_the_padded_steps(variant, base, processor, tmp_path):
    rows = examples("completion", with_text_alone=True)
    padded = mrope.patch(stock(base), variant) if variant else stock(base)
    expected = train("SFT", padded, processor, tmp_path, rows)
    model = mrope.patch(stock(base), variant)
    inner = vision_collator(processor, completion_only_loss=True)
    collator = mrope.PackingCollator(model.config, collator=inner)
    assert_same_steps(train("SFT", model, processor, tmp_path, rows, data_collator=collator), expected)


def test_packing_behind_the_vision_collator_drops_the_padding_alone(base, processor):
    def rows():
        found = examples("completion", with_text_alone=True)
        return [{"images": row["images"], "messages": row["prompt"] + row["completion"]} for row in found]

    model, inner = mrope.patch(stock(base)), vision_collator(processor)
    padded, packed = inner(rows()), mrope.PackingCollator(model.config, collator=inner)(rows())
    assert packed["input_ids"].tolist() == [padded["input_ids"][padded["attention_mask"] == 1].tolist()]
    assert_same(model(**packed).loss, stock(base)(**padded).loss)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("padding_free", [True, False])
def test_the_rows_that_trl_packs_itself_keep_their_samples_apart(family, padding_free):
    theirs = tiny.model(family)
    model = mrope.patch(tiny.twin(theirs))
    samples = [tiny.sample(model, length, seed=length)["input_ids"] for length in (7, 3, 4, 6)]
    rows = [
        {"input_ids": torch.cat(pair, 1)[0].tolist(), "seq_lengths": [ids.shape[1] for ids in pair]}
        for pair in (samples[:2], samples[2:])
    ]
    batch = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0, padding_free=padding_free)(rows)
    expected = torch.cat([theirs(ids).logits[0] for ids in samples])
    assert_same(model(**batch, use_cache=False).logits.flatten(0, 1), expected)
