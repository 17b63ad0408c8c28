"""What a conversion learns from: pictures and questions, which the original model answers itself."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from mrope.analysis.footage import Picture, sample_pictures
from mrope.analysis.media import is_image_file
from mrope.experiments.drawing import COLOURS, SHAPES, SIDE, as_frame, blank, draw_shape, landscape, write

_LONGEST_SIDE = 2 * SIDE
_FRAMES_OF_A_VIDEO = 16
_IMAGE_SHARE = 0.1
_COMMON_TOKENS = 12_000  # Tokenizers number the frequent words first.
_BACKGROUNDS = ("white", "white", "ivory", "lightgrey", "lightblue", "lightyellow", "pink")
_TEXT_QUESTIONS = (
    "Read the text.",
    "Write down all the words that you see.",
    "What does it say?",
    "Transcribe the text.",
)
_SHAPE_QUESTIONS = (
    "Describe the shapes and where they are.",
    "What is shown, and where?",
    "Describe what you see.",
)
_GENERAL_QUESTIONS = ("Describe what you see.", "Describe this in detail.", "What is happening here?")
_TOPIC_QUESTIONS = (
    "Write a short story about {} and {}.",
    "Explain what the words {} and {} mean.",
    "Write a paragraph for an encyclopedia on {} and {}.",
    "Write a Python function about {} and {}.",
    "Give me some advice on {} and {}.",
)


class Example(NamedTuple):
    question: str
    image: Picture | None = None
    frame: Picture | None = None  # A processor resizes the two differently, so a picture is one or the other.

    @property
    def picture(self) -> Picture | None:
        return self.image or self.frame


def make_examples(
    tokenizer: Any, files: Sequence[Path], pictures: int, texts: int, seed: int
) -> list[Example]:
    """Up to two thirds of the pictures are the user's. Generated ones keep the model able to read."""
    random, words = Random(f"examples {seed}"), _common_words(tokenizer)
    examples = list(_from_files(random, files, 2 * pictures // 3))
    kinds = (_page, _shapes, _page, _sign, _scenery)
    for index in range(pictures - len(examples)):
        question, picture = kinds[index % len(kinds)](random, words)
        is_image = picture.width != picture.height or random.random() < _IMAGE_SHARE
        examples.append(Example(question, image=picture) if is_image else Example(question, frame=picture))
    examples += [
        Example(random.choice(_TOPIC_QUESTIONS).format(*random.sample(words, 2))) for _ in range(texts)
    ]
    random.shuffle(examples)
    return examples


def _from_files(random: Random, files: Sequence[Path], most: int) -> Iterator[Example]:
    """Only as many files are read as it takes, and each video gives an equal share."""
    chosen = random.sample(list(files), min(len(files), most))
    share = min(most // max(len(chosen), 1), _FRAMES_OF_A_VIDEO)
    for file in chosen:
        for picture in sample_pictures(file, share, _LONGEST_SIDE):
            question = random.choice(_GENERAL_QUESTIONS)
            if is_image_file(file):
                yield Example(question, image=picture)
            else:
                yield Example(question, frame=as_frame(picture))


def _common_words(tokenizer: Any) -> list[str]:
    tokens = tokenizer.batch_decode([[token] for token in range(min(len(tokenizer), _COMMON_TOKENS))])
    words = sorted({token.strip() for token in tokens if re.fullmatch(" [a-z]{4,9}", token)})
    return words or sorted({token for token in tokens if re.fullmatch("[a-z]{4,9}", token)})


def _page(random: Random, words: list[str]) -> tuple[str, Picture]:
    size = random.randint(22, 46)
    lines = [" ".join(random.sample(words, SIDE // (4 * size))) for _ in range(random.randint(2, 4))]
    # A few are wide, so that a model that takes tiles sees a picture in several.
    page = blank(random.choice(_BACKGROUNDS), (SIDE * random.choice([1] * 7 + [2]), SIDE))
    colour = random.choice(["black", "black", "navy", "maroon"])
    write(page, lines, size, colour, (0.5, random.uniform(0.3, 0.7)))
    return random.choice(_TEXT_QUESTIONS), page


def _sign(random: Random, words: list[str]) -> tuple[str, Picture]:
    background = random.choice([landscape(random), blank(random.choice(_BACKGROUNDS))])
    at = random.uniform(0.35, 0.65), random.uniform(0.15, 0.85)
    lines = [
        random.choice([str.lower, str.upper, str.title])(word)
        for word in random.sample(words, random.randint(1, 2))
    ]
    return random.choice(_TEXT_QUESTIONS), write(background, lines, random.randint(48, 80), at=at)


def _shapes(random: Random, words: list[str]) -> tuple[str, Picture]:
    picture = blank(random.choice(_BACKGROUNDS))
    for _ in range(random.randint(1, 3)):
        at = random.uniform(0.15, 0.85), random.uniform(0.15, 0.85)
        draw_shape(picture, random.choice(SHAPES), random.choice(COLOURS), at, random.uniform(0.08, 0.2))
    return random.choice(_SHAPE_QUESTIONS), picture


def _scenery(random: Random, words: list[str]) -> tuple[str, Picture]:
    return random.choice(_GENERAL_QUESTIONS), landscape(random)
