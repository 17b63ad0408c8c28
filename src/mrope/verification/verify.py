"""`verify`: does an implementation rotate and place tokens as the model was trained to?"""

import safetensors.torch
import torch

from mrope.analysis.formatting import format_count, format_error
from mrope.analysis.specs import allocation_name, checkpoint_of, spec_of
from mrope.schemes.files import FilePath, check_source, check_target, write_atomically
from mrope.spec import Spec
from mrope.verification.diagnosis import diagnose
from mrope.verification.identify import NotARotation, measure
from mrope.verification.placement import PlaceFunction, placement_faults, prompts
from mrope.verification.probe import FARTHEST, MAX_POSITION, MAX_VALUES, Array, Probe, RotateFunction
from mrope.verification.report import Fault, Report
from mrope.verification.stock import Stock

_MAX_FILE_BYTES = 16 * MAX_VALUES  # The largest probe in float64, twice over.
_ABOUT = (
    "x is [batch, seq, heads, dim] and ids is [3 (t, h, w), batch, seq]. Rotate x as queries, in one call "
    "and with no norm, and save the result as y."
)


def verify(
    model: object,
    fn: RotateFunction | None = None,
    *,
    positions: PlaceFunction | None = None,
    vision: bool = False,
    heads: int | None = None,
    max_position: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Report:
    """Check the rotation `fn(x, ids)`, the rule `positions(batch) -> ids`, or both, against `model`.

    With neither, it checks the installed transformers. `fn` is called once, as by `identify`.

    >>> rope = mrope.Rope(Spec.chunked(128, (24, 20, 20), base=5e6))
    >>> verify("qwen3-vl", lambda x, ids: rope(x, x, ids)[0]).faults[0].cause
    'allocation'
    """
    checkpoint = checkpoint_of(model)
    scheme = checkpoint.scheme
    report = Report("the given code", spec_of(scheme, vision))
    probe = _probe_for(report.wanted, heads, max_position)
    if vision and positions is not None:
        raise ValueError("a position function is checked for the language model, not for the vision tower")
    if fn is None and positions is None:
        stock = Stock(checkpoint)
        report.subject = stock.name
        fn = stock.rotate_vision if vision else stock.rotate_text
        positions = stock.place if scheme.rule and not (vision or scheme.tile_side) else None
    if fn is not None:
        _judge_rotation(report, probe, probe.run(fn, dtype, device))
    if positions is not None:
        report.faults += placement_faults(scheme, positions)
        media = "with images and video" if scheme.rule else "of text"
        report.checked.append(f"position ids of {format_count(len(prompts(scheme)), 'prompt')} {media}")
    return report


def write_probe(
    model: object,
    path: FilePath,
    *,
    vision: bool = False,
    heads: int | None = None,
    max_position: int | None = None,
    overwrite: bool = False,
) -> dict[str, list[int]]:
    """Save float32 `x` and int64 `ids` as safetensors for a port to rotate, and return their shapes."""
    target = check_target(path, (".safetensors",), overwrite)
    tensors = _probe_for(spec_of(model, vision), heads, max_position).tensors()
    write_atomically(target, safetensors.torch.save(tensors, {"about": _ABOUT}))
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def verify_outputs(model: object, probe: FilePath, outputs: FilePath, *, vision: bool = False) -> Report:
    """Like `verify`, for a port that rotated the file from `write_probe` and saved the result as `y`."""
    report = Report("the given outputs", spec_of(model, vision))
    x, ids = _read_tensors("the probe", probe, "x", "ids")
    if x.ndim != 4 or x.shape[3] != report.wanted.head_dim or ids.dtype != torch.int64 or not ids.numel():
        raise ValueError(
            f"the probe must be one written for heads of {report.wanted.head_dim} channels; got x of shape "
            f"{list(x.shape)} and {ids.dtype} ids"
        )
    made = _probe_for(report.wanted, x.shape[2], int(ids.max()))
    if not all(map(torch.equal, made.tensors().values(), (x.float(), ids))):
        raise ValueError("the probe was changed after it was written; write a new one")
    _judge_rotation(report, made, made.read(*_read_tensors("the outputs", outputs, "y")))
    return report


def _probe_for(spec: Spec, heads: int | None, max_position: int | None) -> Probe:
    if not any(spec.frequencies):
        raise ValueError("no pair of this model rotates, so there is no rotation to check")
    if heads is None:
        heads = len(spec.head_axes) or 2
    if spec.head_axes and heads != len(spec.head_axes):
        raise ValueError(
            f"heads must be {len(spec.head_axes)}, one for each of {spec.head_axes!r}; got {heads}"
        )
    if max_position is None:
        # A scaling that depends on length shows only past the trained length.
        beyond = 2 * spec.stretch.original_length - 1 if spec.stretch else 0
        max_position = min(max(MAX_POSITION, beyond), FARTHEST)
    return Probe(spec.head_dim, heads, max_position)


def _judge_rotation(report: Report, probe: Probe, output: Array) -> None:
    report.checked.append(f"rotation of {len(probe.x):,} tokens at positions up to {probe.max_position:,}")
    try:
        measured = measure(probe, output)
    except NotARotation as error:
        report.faults.append(Fault("not_a_rotation", f"this is no rotation: {error}"))
        return
    report.found = measured.spec
    report.checked[-1] += (
        f": {allocation_name(measured.spec)}, with lengths steady to {measured.noise:.0e} and angles to "
        f"{measured.drift:.0e} radians"
    )
    report.faults += diagnose(measured, report.wanted, probe.max_position + 1)


def _read_tensors(kind: str, path: FilePath, *names: str) -> list[torch.Tensor]:
    source = check_source(kind, path)
    if source.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{kind} may be at most {_MAX_FILE_BYTES >> 20} MiB; {str(path)!r} is larger")
    try:
        tensors = safetensors.torch.load_file(source)
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(
            f"{kind} cannot be read as safetensors from {str(path)!r} ({format_error(error)})"
        ) from error
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(f"{kind} must hold a tensor named {missing[0]!r}; got {sorted(tensors)!s:.200}")
    return [tensors[name] for name in names]
