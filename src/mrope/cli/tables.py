"""Each command's result as Rich tables and text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mrope.analysis.layout import COLOURS, allocation_name, letters
from mrope.analysis.words import counted, figure
from mrope.cli.printing import plain
from mrope.spec import AXIS_NAMES, Spec

if TYPE_CHECKING:
    from mrope.analysis.bench import Bench
    from mrope.analysis.explain import Explanation
    from mrope.analysis.spectrum import Band, Comparison, Spectrum
    from mrope.analysis.trace import Trace
    from mrope.analysis.verify import Report

_PERIODS = "Periods are in steps. A gap is a range of the head's periods that an axis lacks."


def spectrum(name: str, shown: "Spectrum") -> Group:
    table = new_table("axis", "pairs", "shortest period", "longest period", "largest gap")
    for band in shown.bands:
        table.add_row(axis_label(band.axis), *_band_cells(band))
    return Group(*_heading(name, shown.spec), table, Text(_PERIODS, "dim"), "", *map(Text, shown.notes))


def comparison(names: Sequence[str], shown: "Comparison") -> Group:
    table = new_table("axis", "model", "pairs", "shortest", "longest", "largest gap", left=2)
    for axis in AXIS_NAMES:
        for name, each in zip(names, shown.spectra, strict=True):
            for band in (band for band in each.bands if band.axis == axis):
                table.add_row(axis_label(axis), plain(name), *_band_cells(band))
    lines: list[RenderableType] = []
    for name, each in zip(names, shown.spectra, strict=True):
        lines += _heading(name, each.spec)
    lines += [table, Text(_PERIODS, "dim")]
    for name, each in zip(names, shown.spectra, strict=True):
        lines += ["", Text(f"{plain(name)}:", "bold"), _bullets(each.notes)]
    for name, changes in zip(names[1:], shown.differences[1:], strict=True):
        title = Text(f"From {plain(names[0])} to {plain(name)}:", "bold")
        lines += ["", title, _bullets(changes or ["nothing changes"])]
    return Group(*lines)


def trace(shown: "Trace") -> Group:
    axes = list(shown.segments[0].ranges)
    table = new_table("part", "kind", "grid", "tokens", *(axes if len(axes) > 1 else ["position"]), left=3)
    for segment in shown.segments:
        sides = (segment.grid or ())[segment.kind == "image" :]
        ranges = (_range(low, high) for low, high in segment.ranges.values())
        table.add_row(
            plain(segment.part), segment.kind, "x".join(map(str, sides)), f"{segment.tokens:,}", *ranges
        )
    lines = [f"{counted(shown.tokens, 'token')}. Next position {_id(shown.next)}, delta {_id(shown.delta)}."]
    if between := sum(segment.text_between for segment in shown.segments):
        lines.append(f"Video includes {counted(between, 'token')} of timestamps and markers between frames.")
    return Group(table, *map(Text, lines))


def explanation(shown: "Explanation") -> Group:
    table = new_table("channels", "axis", "frequency", "period", "angle", "before", "after", left=2)
    for turn in shown.turns:
        table.add_row(
            "{}, {}".format(*turn.channels),
            axis_label(turn.axis),
            f"{turn.frequency:.4g}",
            "never" if turn.period is None else f"{turn.period:,.{2 if turn.period < 1e5 else 0}f}",
            f"{turn.angle:.4g}",
            "{:g}, {:g}".format(*turn.before),
            "{:.4f}, {:.4f}".format(*turn.after),
        )
    where = ", ".join(
        f"{name} = {_id(value)}" for name, value in zip(AXIS_NAMES, shown.position, strict=True)
    )
    scale = "" if shown.spec.amplitude == 1 else f", times {shown.spec.amplitude:.6g}"
    return Group(
        Text(f"At {where}, a pair's angle is its axis's position times its frequency, in radians."),
        Text(f"(x, y) becomes (x cos - y sin, x sin + y cos){scale}."),
        table,
        Text(f"Result: [{', '.join(f'{value:.4f}' for value in shown.result)}]"),
    )


def report(name: str, shown: "Report") -> Group:
    lines: list[RenderableType] = [*_heading(name, shown.wanted), ""]
    if shown.found is not None:
        lines += [*_heading(shown.subject, shown.found), ""]
    lines += [Text("Checked:", "bold"), _bullets(shown.checked), ""]
    if shown.ok:
        return Group(*lines, Text(f"No fault found in {shown.subject}.", "bold"))
    table = new_table("cause", "what happens", left=2)
    table.columns[0].no_wrap = True
    for fault in shown.faults:
        table.add_row(fault.cause, fault.message)
    return Group(*lines, Text(f"{counted(len(shown.faults), 'fault')} in {shown.subject}:", "bold"), table)


def probe(path: str, shapes: dict[str, list[int]]) -> Group:
    steps = [
        f"x is float32 {shapes['x']}: batch, seq, heads, dim",
        f"ids is int64 {shapes['ids']}: the axes t, h and w, batch, seq",
        "rotate x as queries, in one call and with no norm",
        "save the result as y in a safetensors file, in the shape of x",
        "run verify again, with --probe for this file and --outputs for that one",
    ]
    return Group(Text(f"Wrote {plain(path)}.", "bold"), _bullets(steps))


def bench(name: str, shown: "Bench") -> Group:
    table = new_table("tokens", *shown.timings[0].seconds, "speed-up", left=0)
    for timing in shown.timings:
        times = (figure(seconds * 1e6) for seconds in timing.seconds.values())
        table.add_row(f"{timing.tokens:,}", *times, f"{timing.speed_up:.1f}x")
    shape = "{} + {} heads of {}".format(*shown.heads, shown.head_dim)
    return Group(
        Text.assemble((plain(name), "bold"), f": {shown.work}; {shape} in {shown.dtype}"),
        Text(f"{shown.machine}, {shown.kernel} kernel"),
        table,
        Text("Median microseconds a call. The speed-up is over the fastest of the others.", "dim"),
        Text(shown.caveat),
    )


def _heading(name: str, spec: Spec) -> list[Text]:
    """A model's name and layout, and its strip: a letter for each pair, fastest first."""
    about = f"{allocation_name(spec)}, {counted(len(spec.axes), 'pair')} in {spec.head_dim} channels"
    lines = [Text.assemble((plain(name), "bold"), f": {about}, {spec.pairing} pairing")]
    rows = letters(spec)
    for row in dict.fromkeys(rows):
        strip = Text.assemble(*((letter, f"#FFFFFF on {COLOURS[letter]}") for letter in row), overflow="fold")
        lines.append(strip.append(f" {counted(rows.count(row), 'KV head')}" if spec.head_axes else ""))
    return lines


def _band_cells(band: "Band") -> list[str]:
    low, high = band.gap
    gap = f"{figure(low)} to {figure(high)} ({figure(high / low)}x)" if high > low else "none"
    return [str(band.pairs), figure(band.shortest), figure(band.longest), gap]


def new_table(*headers: str, left: int = 1) -> Table:
    """The first `left` columns hold words, and the others numbers. No cell is ever cut short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return table


def _bullets(items: Iterable[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    for item in items:
        grid.add_row("-", Text(item, overflow="fold"))
    return grid


def axis_label(name: str) -> Text:
    return Text(name, f"bold {COLOURS[name]}")


def _id(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".")


def _range(low: float, high: float) -> str:
    return _id(low) if low == high else f"{_id(low)}..{_id(high)}"
