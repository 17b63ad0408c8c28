"""The tokens that a processor writes around images and videos. Many ports find the media by them."""

from typing import NamedTuple

from torch import Tensor

from mrope.positions.kinds import VIDEO
from mrope.positions.limits import MAX_POSITION
from mrope.positions.rule import Rule
from mrope.schemes.keys import Config, read_section
from mrope.spec.numbers import check_int

# The start and end of an image, then of a video if they differ. They belong to a tokenizer, which a scheme
# names only by its video placeholder, and presets and some configs leave them out.
_BY_VIDEO_TOKEN = {
    151_656: (151_652, 151_653),  # Qwen2 and Qwen3
    248_057: (248_053, 248_054),  # Qwen3.5
    151_344: (151_339, 151_340),  # GLM-4.1V
    151_364: (151_339, 151_340),  # GLM-4.5V
    59_281: (59_256, 59_257),  # GLM-OCR
    103_367: (101_304, 101_305, 101_306, 101_307),  # ERNIE 4.5 VL
    100_296: (101_305, 101_306),  # PaddleOCR-VL
    18: (20, 21),  # Cosmos 3 Edge
}


class Markers(NamedTuple):
    image_start: int
    image_end: int
    video_start: int
    video_end: int


def find_markers(rule: Rule, config: Config) -> Markers:
    """The config's, or else the tokenizer's. An unknown tokenizer gets two ids that mean nothing else."""
    config = read_section(config, "thinker_config") or config
    spare = max(*rule.picture_token_ids, *(rule.video_markers or ()), rule.audio_token_id or 0, 3) + 1
    usual = (_BY_VIDEO_TOKEN.get(rule.video_token_id or -1, (spare, spare + 1)) * 2)[:4]
    ids = []
    for name, default in zip(Markers._fields, usual, strict=True):
        keys = f"{name}_token_id", f"vision_{name.partition('_')[2]}_token_id"
        stated = (check_int(key, config[key], 0, MAX_POSITION) for key in keys if config.get(key) is not None)
        ids.append(next(stated, default))
    return Markers(*ids[:2], *(rule.video_markers or ids[2:]))


def write_markers(tokens: Tensor, kinds: Tensor, rule: Rule, markers: Markers) -> None:
    """Overwrite the text on both sides of one image or video, which `kinds` marks in a row of `tokens`."""
    inside, is_video = kinds != 0, bool((kinds == VIDEO).any())
    start, end = markers[:2] if rule.video_markers or not is_video else markers[2:]
    tokens[inside.roll(-1) & ~inside] = start
    tokens[inside.roll(1) & ~inside] = end
    if is_video and rule.video_markers:  # Each frame is written as an image, and a timestamp follows it.
        first, last = inside.nonzero()[[0, -1], 0]
        tokens[inside] = rule.image_token_id
        tokens[first - 2], tokens[last + 3] = markers[2:]
