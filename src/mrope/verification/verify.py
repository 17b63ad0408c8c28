"""`verify`: does an implementation rotate and place tokens as the model was trained to?"""

import torch

from mrope.analysis.specs import allocation_name, checkpoint_of, spec_of
from mrope.schemes.engines import engine_warnings
from mrope.schemes.files import FilePath
from mrope.schemes.sources import Checkpoint
from mrope.spec import Spec
from mrope.verification import position_probe
from mrope.verification.cases import make_cases
from mrope.verification.diagnosis import diagnose
from mrope.verification.exact import exact_spec
from mrope.verification.identify import NotARotation, measure
from mrope.verification.placement import PlaceFunction, check_positions, collect_answers
from mrope.verification.probe import FARTHEST, MAX_POSITION, Array, Probe, RotateFunction
from mrope.verification.report import Fault, Report
from mrope.verification.stock import Stock
from mrope.verification.tensor_files import TensorFile, write_tensors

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

    With neither, it checks the installed transformers. `fn` is called once, as by `identify`. `positions`
    may return `(ids, deltas)`, and its decoding offsets are then checked too.

    >>> rope = mrope.Rope(Spec.chunked(128, (24, 20, 20), base=5e6))
    >>> verify("qwen3-vl", lambda x, ids: rope(x, x, ids)[0]).faults[0].cause
    'allocation'
    """
    checkpoint = checkpoint_of(model)
    scheme = checkpoint.scheme
    report = _new_report("the given code", checkpoint, vision)
    probe = _probe_for(report.wanted, heads, max_position)
    if positions is not None:
        _refuse_tower(vision)
    if fn is None and positions is None:
        stock = Stock(checkpoint)
        report.subject = stock.name
        fn = stock.rotate_vision if vision else stock.rotate_text
        positions = stock.place if scheme.rule and not (vision or scheme.tile_side) else None
    if fn is not None:
        _check_rotation(report, probe, probe.run(fn, dtype, device))
    if positions is not None:
        cases = make_cases(checkpoint)
        check_positions(report, scheme, cases, collect_answers(positions, scheme, cases, report))
    return report


def write_probe(
    model: object,
    path: FilePath,
    *,
    positions: bool = False,
    vision: bool = False,
    heads: int | None = None,
    max_position: int | None = None,
    overwrite: bool = False,
) -> dict[str, list[int]]:
    """Save float32 `x` and int64 `ids` as safetensors for a port to rotate, and return their shapes.

    With `positions`, save a processor's batches for a port to place.
    """
    if positions:
        _refuse_tower(vision)
        if heads is not None or max_position is not None:
            raise ValueError("heads and max_position have no use in a position probe")
        tensors = position_probe.tensors_of(make_cases(checkpoint_of(model)))
        metadata = position_probe.METADATA
    else:
        tensors = _probe_for(spec_of(model, vision), heads, max_position).tensors()
        metadata = {"about": _ABOUT}
    write_tensors(path, tensors, metadata, overwrite)
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def verify_outputs(model: object, probe: FilePath, outputs: FilePath, *, vision: bool = False) -> Report:
    """Like `verify`, for a port that answered either kind of file from `write_probe`."""
    checkpoint = checkpoint_of(model)
    report, probe_file = _new_report("the given outputs", checkpoint, vision), TensorFile("the probe", probe)
    if position_probe.is_position_probe(probe_file):
        _refuse_tower(vision)
        cases, scheme = make_cases(checkpoint), checkpoint.scheme
        position_probe.check_unchanged(probe_file, cases)
        answers = position_probe.read_answers(TensorFile("the outputs", outputs), scheme, cases, report)
        check_positions(report, scheme, cases, answers)
        return report
    x, ids = probe_file["x"], probe_file["ids"]
    if x.ndim != 4 or x.shape[3] != report.wanted.head_dim or ids.dtype != torch.int64 or not ids.numel():
        raise ValueError(
            f"the probe must be one written for heads of {report.wanted.head_dim} channels; got x of shape "
            f"{list(x.shape)} and {ids.dtype} ids"
        )
    expected = _probe_for(report.wanted, x.shape[2], int(ids.max()))
    if not all(map(torch.equal, expected.tensors().values(), (x.float(), ids))):
        raise ValueError("the probe was changed after it was written; write a new one")
    _check_rotation(report, expected, expected.read(TensorFile("the outputs", outputs)["y"]))
    return report


def _new_report(subject: str, checkpoint: Checkpoint, vision: bool) -> Report:
    warnings = [] if vision else engine_warnings(checkpoint)
    return Report(subject, spec_of(checkpoint.scheme, vision), warnings=warnings)


def _refuse_tower(vision: bool) -> None:
    if vision:
        raise ValueError("positions are checked for the language model, not for the vision tower")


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


def _check_rotation(report: Report, probe: Probe, output: Array) -> None:
    report.checked.append(f"rotation of {len(probe.x):,} tokens at positions up to {probe.max_position:,}")
    try:
        measured = measure(probe, output)
    except NotARotation as error:
        report.faults.append(Fault("not_a_rotation", f"this is no rotation: {error}"))
        return
    report.found = exact_spec(measured.spec, measured.uncertainty, measured.noise)
    report.checked[-1] += (
        f": {allocation_name(measured.spec)}, with lengths steady to {measured.noise:.0e} and angles to "
        f"{measured.drift:.0e} radians"
    )
    report.faults += diagnose(measured, report.wanted, probe.max_position + 1)
