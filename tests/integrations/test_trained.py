"""Trained weights: SmolVLM2 on a real photo and real video."""

import pytest
import torch
import transformers

import mrope
from examples import common, tiny
from mrope.experiments.chat import Chat
from mrope.experiments.drawing import blank, write
from mrope.integrations.hf import tower
from tests.integrations.models import generate, without

pytestmark = pytest.mark.hub


def assert_close(found, expected):
    """Thirty trained layers, with logits of up to 30 or so."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


@torch.no_grad()
def test_smolvlm2():
    """One test, so that one process loads the weights and runs the slow tower once for each picture."""
    stock = transformers.AutoModelForImageTextToText.from_pretrained(common.TRAINED, dtype=torch.float32)
    chat = Chat(mrope.patch(tiny.twin(stock)), transformers.AutoProcessor.from_pretrained(common.TRAINED))
    frames = [picture for _, picture in common.read_video(common.sample_clip())][::10]
    photo = chat.encode("What is this person wearing?", common.read_image())
    video = chat.encode("What do you see?", frames=frames)
    features = {}
    with tower.remembering(chat.model, features):
        for inputs in (photo, video):
            expected, found = (generate(model, inputs, max_new_tokens=12) for model in (stock, chat.model))
            assert torch.equal(found.sequences, expected.sequences)
            assert_close(found.logits, expected.logits)
        check_stream(chat)
        check_packing(chat.model, [photo, video])

    mrope.patch(chat.model, "interleaved")  # Inside `remembering`, this would end it.
    with tower.remembering(chat.model, features):
        text = chat.encode("What is a rotation?")
        assert_close(chat.model(**text).logits, stock(**text).logits)
        check_packing(chat.model, [photo, text, video])
        check_stream_before_eviction(chat.model, photo, video)


def check_packing(model, samples):
    alone = torch.cat([model(**sample).logits for sample in samples], 1)
    assert_close(model(**mrope.PackingCollator(model.config)(samples)).logits, alone)


def check_stream_before_eviction(model, first, second):
    cache = mrope.StreamingCache(model, frames=2)
    for inputs in (first, second):
        cache.start_frame()
        logits = model(**inputs, past_key_values=cache).logits
    whole = {key: torch.cat([first[key], second[key]], 1) for key in without(first, "attention_mask")}
    assert_close(logits, model(**whole).logits[:, -logits.shape[1] :])


def check_stream(chat):
    """After any number of evictions, the model reads the card in its window and not the ones before."""
    cards = {word: write(blank(), [word], 96) for word in ("tiger", "piano")}
    cache = mrope.StreamingCache(chat.model, frames=2)
    chat.model(input_ids=chat.tokenize("<|im_start|>User:"), past_key_values=cache)
    question = chat.tokenize('What is written here?<end_of_utterance>\nAssistant: The word is "')
    for word in ("tiger", "piano", "tiger"):
        frame = chat.processor(
            text="<image>", images=[cards[word]], do_image_splitting=False, return_tensors="pt"
        )
        for _ in range(2):
            cache.start_frame()
            chat.model(**frame, past_key_values=cache, logits_to_keep=1)
        held = cache.get_seq_length()
        tokens = chat.model.generate(
            input_ids=question, past_key_values=cache, max_new_tokens=3, do_sample=False
        )
        assert chat.tokenizer.decode(tokens[0, question.shape[1] :]).startswith(word)
        cache.crop(held - cache.get_seq_length())
