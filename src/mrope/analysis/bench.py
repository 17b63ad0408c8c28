"""`bench`: our rotation beside eager and compiled PyTorch, on this machine and at a model's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mrope.analysis.devices import read_device
from mrope.analysis.formatting import format_count, format_error
from mrope.analysis.specs import checkpoint_of
from mrope.analysis.timing import Work, race, wall_clock
from mrope.analysis.workload import Workload, work_name
from mrope.rotary import Rope
from mrope.rotary.internals import compile_error
from mrope.schemes.configs import find_decoder, text_section
from mrope.schemes.families import Decoder
from mrope.schemes.sources import Checkpoint
from mrope.spec import Spec
from mrope.spec.numbers import check_float, check_int, check_list

MAX_VALUES, MAX_LENGTHS, MAX_HEADS, MAX_SECONDS = 2**27, 16, 1024, 60
CAVEAT = (
    "Norm and rotation are only a few percent of a text layer, so a whole model "
    "gains far less than these ratios."
)


@dataclass(frozen=True)
class Timing:
    """Median `seconds` a call for each contender, and our speed-up over the fastest of the others."""

    tokens: int
    seconds: dict[str, float]
    speed_up: float


@dataclass(frozen=True)
class Bench:
    work: str
    heads: list[int]
    head_dim: int
    dtype: str
    machine: str
    kernel: str
    timings: list[Timing]
    caveat: str = CAVEAT


def bench(
    model: object,
    tokens: Sequence[int] = (1, 256, 2048),
    *,
    heads: Sequence[int] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    norm: bool | None = None,
    backward: bool = False,
    compiled: bool = True,
    seconds: float = 1.0,
    progress: Callable[[int, int, str], object] = lambda done, total, doing: None,
) -> Bench:
    """Time one layer's rotation of q and k for each of `tokens`, for about `seconds` each.

    `heads` is (query, KV) and `norm` adds the QK norm; both default to the model's. Each contender's result
    is checked against ours first. `progress(done, total, doing)` is called before each step.
    """
    checkpoint = checkpoint_of(model)
    spec = checkpoint.scheme.text
    counts = _read_heads(_heads_of(checkpoint) if heads is None else heads, spec)
    most = MAX_VALUES // (sum(counts) * spec.head_dim)
    lengths = [
        check_int("each of tokens", each, 1, most) for each in check_list("tokens", tokens, 1, MAX_LENGTHS)
    ]
    if check_float("seconds", seconds, above=0) > MAX_SECONDS:
        raise ValueError(f"seconds must be at most {MAX_SECONDS}; got {seconds:g}")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be torch's float32, bfloat16 or float16; got {dtype!r}")
    device = read_device(device)
    decoder = find_decoder(checkpoint.config)[0] if checkpoint.config else Decoder({})
    normed, gated = decoder.qk_norm if norm is None else norm, decoder.gated

    names = ["mrope", "eager", "compiled"] if compiled else ["mrope", "eager"]
    steps, timings = len(names) + 1, []
    for index, length in enumerate(lengths):
        workload = Workload(spec, counts, length, dtype, device, normed, backward, gated)
        works = {}
        for step, name in enumerate(names, index * steps):
            progress(step, len(lengths) * steps, f"{format_count(length, 'token')}: preparing {name}")
            works[name] = _prepared(workload, name)
        progress(step + 1, len(lengths) * steps, f"{format_count(length, 'token')}: timing")
        times = race(works, seconds, _clock(device))
        timings.append(Timing(length, times, min(times[name] for name in names[1:]) / times["mrope"]))

    if device.type == "cpu":
        machine = f"CPU, {format_count(torch.get_num_threads(), 'thread')}"
    else:
        machine = torch.cuda.get_device_name(device)
    return Bench(
        work_name(normed, backward),
        counts,
        spec.head_dim,
        str(dtype).removeprefix("torch."),
        f"{machine}, torch {torch.__version__}",
        Rope(spec).kernel(workload.inputs[0][0]),
        timings,
    )


def _heads_of(checkpoint: Checkpoint) -> object:
    if checkpoint.preset and checkpoint.preset.heads:
        return checkpoint.preset.heads
    text = text_section(checkpoint.config) if checkpoint.config else {}
    if "num_attention_heads" not in text:
        raise ValueError(
            "this model's head counts are not known; give them as --heads Q,KV (heads in Python)"
        )
    return text["num_attention_heads"], text.get("num_key_value_heads") or text["num_attention_heads"]


def _read_heads(heads: object, spec: Spec) -> list[int]:
    queries, keys = (
        check_int("each of heads", count, 1, MAX_HEADS) for count in check_list("heads", heads, 2, 2)
    )
    if spec.head_axes and (keys != len(spec.head_axes) or queries % keys):
        raise ValueError(
            f"heads must be a multiple of {len(spec.head_axes)} and {len(spec.head_axes)}, to fit "
            f"{spec.head_axes!r}; got {queries} and {keys}"
        )
    return [queries, keys]


def _prepared(workload: Workload, name: str) -> Work:
    try:
        return workload.work(getattr(workload, name)())
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{workload.tokens:,} tokens do not fit in the device's free memory") from error
    except compile_error() as error:
        raise ValueError(
            "torch.compile does not work here; leave it out with --no-compiled (compiled=False in Python) "
            f"({format_error(error)})"
        ) from error


def _clock(device: torch.device) -> Callable[[Work, int], float]:
    """A GPU runs behind its caller, so the time includes waiting for it to finish."""

    def clock(work: Work, calls: int) -> float:
        return wall_clock(work, calls) + wall_clock(lambda: torch.cuda.synchronize(device), 1)

    return wall_clock if device.type == "cpu" else clock
