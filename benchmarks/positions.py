"""Position ids beside transformers' `get_rope_index`: `python -m benchmarks.positions`."""

import random
import sys
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

import mrope
from benchmarks.timing import markdown_table, race
from mrope.positions import blocks, grids
from mrope.positions.kinds import AUDIO, IMAGE, TEXT, VIDEO

OMNI = {"qwen2_5_omni": "Qwen2_5Omni", "qwen3_omni_moe": "Qwen3OmniMoe"}
MARKERS = (151_652, 151_647)  # Those that open a video and its audio.


def make_batch(rows: list[list[tuple[int, int]]], **media: list) -> dict[str, torch.Tensor]:
    """What a processor returns for rows of (kind, tokens) runs, padded on the left."""
    kinds = [torch.tensor(runs)[:, 0].repeat_interleave(torch.tensor(runs)[:, 1]) for runs in rows]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    return {
        "input_ids": torch.tensor([11, 151_655, 151_656, 151_646])[pad(kinds)],
        "attention_mask": pad([torch.ones_like(row) for row in kinds]),
        "mm_token_type_ids": pad(kinds),
        **{name: torch.tensor(values) for name, values in media.items()},
    }


def one_image() -> dict[str, torch.Tensor]:
    return make_batch([[(TEXT, 15), (IMAGE, 14 * 18), (TEXT, 33)]], image_grid_thw=[[1, 28, 36]])


def mixed_images() -> dict[str, torch.Tensor]:
    chance = random.Random(0)
    rows, sizes = [], []
    for _ in range(32):
        rows.append([(TEXT, chance.randint(5, 40))])
        for _ in range(3):
            height, width = chance.randint(8, 24), chance.randint(8, 24)
            rows[-1] += [(IMAGE, height * width), (TEXT, chance.randint(5, 40))]
            sizes.append([1, 2 * height, 2 * width])
    return make_batch(rows, image_grid_thw=sizes)


def timestamped_video(frames: int) -> dict[str, torch.Tensor]:
    runs = [(TEXT, 8), (VIDEO, 16 * 16)] * frames + [(TEXT, 20)]
    return make_batch([runs], video_grid_thw=[[frames, 32, 32]])


def timed_video(frames: int) -> dict[str, torch.Tensor]:
    runs = [(TEXT, 15), (VIDEO, frames * 12 * 22), (TEXT, 20)]
    return make_batch([runs], video_grid_thw=[[frames, 24, 44]], second_per_grid_ts=[1.0])


def video_with_audio(seconds: int) -> dict[str, torch.Tensor]:
    runs = [(TEXT, 15), *[(VIDEO, 8 * 8), (AUDIO, 25)] * seconds, (TEXT, 20)]
    batch = make_batch([runs], video_grid_thw=[[seconds, 16, 16]], video_second_per_grid=[1.0])
    batch["input_ids"][0, 13:15] = torch.tensor(MARKERS)
    del batch["mm_token_type_ids"]
    return batch


def stock_model(model_type: str) -> torch.nn.Module:
    with torch.device("meta"):
        if model_type not in OMNI:
            return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type))
        thinker = getattr(transformers, f"{OMNI[model_type]}ThinkerForConditionalGeneration")
        settings = {"text_config": {"head_dim": 128}, "audio_config": {"n_window": 50}}
        return thinker(thinker.config_class(vision_start_token_id=MARKERS[0], **settings))


def stock_call(model: torch.nn.Module, batch: dict) -> Callable:
    if "video_second_per_grid" not in batch:
        return partial(model.get_rope_index, **batch)
    tokens = (batch["input_ids"] == model.config.audio_token_id).sum(1)
    # The spectrogram frames that each audio encoder turns into so many tokens.
    frames = 4 * tokens if "qwen2_5" in model.config.model_type else tokens // 13 * 100 + tokens % 13 * 8
    arguments = {key: value for key, value in batch.items() if key != "video_second_per_grid"}
    timing = {"audio_seqlens": frames, "second_per_grids": batch["video_second_per_grid"]}
    return partial(model.get_rope_index, **arguments, **timing, use_audio_in_video=True)


def forget_shapes() -> None:
    for cached in (blocks._small_frame, blocks._small_text, blocks.padding_block, grids.merged_sides):
        cached.cache_clear()


def compare(work: str, model: torch.nn.Module, batch: dict, target: int = 0, cold: bool = False) -> list[str]:
    positions, stock = mrope.load(model.config).positions, stock_call(model, batch)

    def ours() -> mrope.Positions:
        if cold:
            forget_shapes()
        return positions(batch)

    ids, deltas = stock()
    if not (torch.equal(ours().ids, ids) and torch.equal(ours().deltas, deltas)):
        sys.exit(f"{work}: the ids differ from those of transformers {transformers.__version__}")
    seconds = race({"stock": stock, "ours": ours}, seconds=2)
    ratio = seconds["stock"] / seconds["ours"]
    times = [f"{seconds[name] * 1e3:.3g} ms" for name in ("stock", "ours")]
    verdict = f"{target}x, {'met' if ratio >= target else 'MISSED'}" if target else "none"
    return [work, f"{ids[0].numel():,}", *times, f"{ratio:.1f}x", verdict]


def peak_bytes(call: partial) -> int:
    tracemalloc.start()  # It sees NumPy's arrays, and those are all that positions allocate.
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def grow(preset: str, video: Callable[[int], dict], frames: tuple[int, int]) -> list[str]:
    """Growth, beside that of filling a new array: linear work that pays for fresh pages too."""
    positions = mrope.load(preset).positions
    calls, fills = {}, {}
    for name, batch in zip(("short", "long"), map(video, frames), strict=True):
        calls[name] = partial(positions, batch)
        fills[name] = partial(np.full, 3 * batch["input_ids"].numel(), 1)
    seconds, floor = race(calls, seconds=2), race(fills, seconds=1)
    peaks = {name: peak_bytes(call) for name, call in calls.items()}
    return [
        preset,
        f"{frames[0]:,} to {frames[1]:,}",
        f"{seconds['long'] * 1e3:.3g} ms ({seconds['long'] / seconds['short']:.1f}x)",
        f"{floor['long'] * 1e3:.3g} ms ({floor['long'] / floor['short']:.1f}x)",
        f"{peaks['long'] / 1e6:.0f} MB ({peaks['long'] / peaks['short']:.1f}x)",
    ]


def time_variants() -> list[list[str]]:
    model, batch = mrope.load("qwen2.5-vl"), timed_video(1024)
    names = ("vanilla", "v2pe", "mrope-i", "videorope", "mmrope", "circlerope")
    schemes = {"the model's own": model} | {name: model.variant(name) for name in names}
    seconds = race({name: partial(scheme.positions, batch) for name, scheme in schemes.items()}, seconds=3)
    return [[name, f"{each * 1e3:.2g} ms"] for name, each in seconds.items()]


def main() -> None:
    qwen3, qwen2_5 = stock_model("qwen3_vl"), stock_model("qwen2_5_vl")
    ratios = [
        compare("Qwen3-VL, one image", qwen3, one_image(), 3),
        compare("Qwen3-VL, 32 rows x 3 images", qwen3, mixed_images(), 20),
        compare("the same, every shape seen for the first time", qwen3, mixed_images(), cold=True),
        compare("Qwen3-VL, 1,024 frames", qwen3, timestamped_video(1024), 20),
        compare("Qwen2.5-VL, 1,024 frames", qwen2_5, timed_video(1024)),
        compare("Qwen2.5-Omni, 2 minutes with audio", stock_model("qwen2_5_omni"), video_with_audio(120)),
        compare("Qwen3-Omni, the same", stock_model("qwen3_omni_moe"), video_with_audio(120)),
    ]
    header = ["Work", "Tokens", "transformers", "mrope", "Ratio", "Target"]
    print(markdown_table(header, ratios), end="\n\n")
    print(markdown_table(["Qwen2.5-VL, 1,024 frames, under", "Time"], time_variants()), end="\n\n")
    growths = [
        grow(preset, video, frames)
        for frames in ((1024, 10_240), (10_240, 20_480))
        for preset, video in (("qwen3-vl", timestamped_video), ("qwen2.5-vl", timed_video))
    ]
    header = ["Preset", "Frames", "Time", "Filling a new array", "Peak memory"]
    print(markdown_table(header, growths))


if __name__ == "__main__":
    main()
