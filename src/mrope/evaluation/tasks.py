"""What is planted in a video, and what is asked about it.

A trial's content depends on its number and the seed, not on the video's length. Within each four trials in a
row, every option of a question is the right one equally often. A page's words are in random order instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import NamedTuple

from mrope.analysis.footage import Picture
from mrope.experiments.drawing import blank, landscape, write

BALANCED_TRIALS = 4
MIN_FRAMES = 8
_WORDS = {
    "animal": ("tiger", "horse", "rabbit", "monkey"),
    "fruit": ("banana", "lemon", "cherry", "mango"),
    "instrument": ("piano", "guitar", "violin", "trumpet"),
    "sport": ("tennis", "soccer", "hockey", "golf"),
    "metal": ("copper", "silver", "iron", "steel"),
    "job": ("doctor", "farmer", "pilot", "lawyer"),
}
_LOOKALIKES = ("window", "letter", "pocket", "bridge")
_LOOKALIKE_PERIOD = 8
_SIDES = (
    {"on the left": (0.25, 0.5), "on the right": (0.75, 0.5)},
    {"at the top": (0.5, 0.15), "at the bottom": (0.5, 0.85)},
)
_PAGE_WORDS = """anchor basket candle desert engine forest garden hammer island jacket kitchen ladder market
    needle ocean pencil river shadow table valley winter castle mirror button""".split()  # noqa: SIM905


class Question(NamedTuple):
    text: str
    lead: str  # The start of the answer, which each option continues.
    options: tuple[str, ...]
    right: int
    depth: float  # Where its content is: 0 in the first frame, and 1 in the last.


class Trial(NamedTuple):
    planted: dict[int, Picture]  # By frame.
    questions: list[Question]


@dataclass(frozen=True)
class Task:
    title: str
    chance: float
    make: Callable[[Random, int, int], Trial]  # From the trial's number and the number of frames.


def make_trial(task: str, trial: int, frames: int, seed: int) -> Trial:
    # Trials that balance each other draw the same numbers.
    return TASKS[task].make(Random(f"{task} {seed} {trial // BALANCED_TRIALS}"), trial, frames)


def make_video(
    footage: Sequence[Picture], planted: dict[int, Picture], trial: int, frames: int
) -> list[Picture]:
    """The footage repeats, and begins elsewhere in each trial."""
    return [planted.get(index) or footage[(index + 7 * trial) % len(footage)] for index in range(frames)]


def generated_footage() -> list[Picture]:
    return [landscape(Random(f"footage {index}")) for index in range(24)]


@cache
def _card(word: str) -> Picture:
    return write(blank(), [word], 96)


def _spread(random: Random, count: int, frames: Sequence[int]) -> list[int]:
    """One of `frames` from each of `count` equal stretches."""
    ends = [len(frames) * index // count for index in range(count + 1)]
    return [frames[ends[i] + int(random.random() * (ends[i + 1] - ends[i]))] for i in range(count)]


def _needles(random: Random, trial: int, frames: int, taken: Sequence[int] = ()) -> Trial:
    kinds = random.sample(list(_WORDS), len(_WORDS))
    rights = {kind: (random.randrange(4) + trial) % 4 for kind in kinds}
    shift = trial % len(kinds)
    places = _spread(random, len(kinds), [index for index in range(frames) if index not in taken])
    planted, questions = {}, []
    for kind, place in zip(kinds[shift:] + kinds[:shift], places, strict=True):
        planted[place] = _card(_WORDS[kind][rights[kind]])
        text = f"The name of which {kind} is written in the video?"
        lead = f'The {kind} written in the video is "'
        questions.append(Question(text, lead, _WORDS[kind], rights[kind], place / (frames - 1)))
    return Trial(planted, questions)


def _among_lookalikes(random: Random, trial: int, frames: int) -> Trial:
    places = range(_LOOKALIKE_PERIOD // 2, frames, _LOOKALIKE_PERIOD)
    cards = {place: _card(_LOOKALIKES[index % len(_LOOKALIKES)]) for index, place in enumerate(places)}
    needles = _needles(random, trial, frames, places)
    return needles._replace(planted=needles.planted | cards)


def _two_words(random: Random) -> tuple[str, ...]:
    return tuple(random.choice(_WORDS[kind]) for kind in random.sample(list(_WORDS), 2))


def _order(random: Random, trial: int, frames: int) -> Trial:
    words = _two_words(random)
    first, places = trial % 2, _spread(random, 2, range(frames))
    planted = {places[0]: _card(words[first]), places[1]: _card(words[1 - first])}
    # Asked both ways, so that a liking for the later word, or for the earlier, gains nothing.
    questions = [
        Question(f"Which word is shown {when}?", f'The {when} word is "', words, right, place / (frames - 1))
        for when, right, place in zip(("first", "last"), (first, 1 - first), places, strict=True)
    ]
    return Trial(planted, questions)


def _place(random: Random, trial: int, frames: int) -> Trial:
    words, place, card = _two_words(random), int(random.random() * frames), blank()
    questions = []
    for index, (side, at) in enumerate(_SIDES[trial // 2 % 2].items()):
        right = (trial + index) % 2
        write(card, [words[right]], 64, at=at)
        questions.append(
            Question(f"Which word is {side}?", f'The word {side} is "', words, right, place / (frames - 1))
        )
    return Trial({place: card}, questions)


def _reading(random: Random, trial: int, frames: int) -> Trial:
    """Three lines of three words. The options are the next word and the three after it."""
    words, place = random.sample(_PAGE_WORDS, 9), int(random.random() * frames)
    words = words[trial % 4 :] + words[: trial % 4]
    page = write(blank(), [" ".join(words[start : start + 3]) for start in (0, 3, 6)], 44)
    text, questions = "Read the text that is shown in the video.", []
    for read in range(1, 6):
        options = tuple(sorted(words[read : read + 4]))
        lead = f'The text reads "{" ".join(words[:read])} '
        questions.append(Question(text, lead, options, options.index(words[read]), place / (frames - 1)))
    return Trial({place: page}, questions)


TASKS = {
    "needle": Task("six words, each on one frame", 1 / 4, _needles),
    "lookalikes": Task("the same among look-alike cards", 1 / 4, _among_lookalikes),
    "order": Task("which of two words came first", 1 / 2, _order),
    "place": Task("where a word is in its frame", 1 / 2, _place),
    "reading": Task("the next word of three lines", 1 / 4, _reading),
}
