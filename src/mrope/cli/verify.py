"""`mrope verify`."""

import os
import pkgutil
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Exit, Option

import mrope
from mrope.analysis.formatting import format_count, format_error, format_list
from mrope.cli import printing
from mrope.cli.options import Dtype, Force, Json, Model, Vision, refuse_beside
from mrope.cli.printing import plain
from mrope.cli.tables import bullets, heading, new_table, warning_lines

if TYPE_CHECKING:
    from mrope.verification.report import Report

FAULT_FOUND = 1
_FUNCTION = "MODULE:FUNCTION"


def verify(
    model: Model,
    function: Annotated[str | None, Option(metavar=_FUNCTION, help="Your rotation, fn(x, ids).")] = None,
    positions: Annotated[
        str | None, Option(metavar=_FUNCTION, help="Your position rule, fn(batch) -> ids or (ids, deltas).")
    ] = None,
    write_probe: Annotated[
        str | None, Option(metavar="FILE", help="Write x and ids as .safetensors.")
    ] = None,
    write_position_probe: Annotated[
        str | None, Option(metavar="FILE", help="Write a processor's batches as .safetensors.")
    ] = None,
    probe: Annotated[str | None, Option(metavar="FILE", help="The probe that your port was given.")] = None,
    outputs: Annotated[str | None, Option(metavar="FILE", help="What it made of that probe.")] = None,
    heads: Annotated[int | None, Option(help="The heads of x.  [default: 2]")] = None,
    max_position: Annotated[int | None, Option(help="The largest of ids.  [default: 32767]")] = None,
    dtype: Annotated[Dtype | None, Option(help="The dtype of x.  [default: float32]")] = None,
    device: Annotated[str | None, Option(help="The device of x and ids.  [default: cpu]")] = None,
    vision: Vision = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Check an implementation, and name what is wrong with it.

    By default it checks the installed transformers. x is [batch, seq, heads, dim], and ids is
    [3, batch, seq]. The status is 1 if there is a fault.

    \b
    Example: mrope verify qwen2.5-vl
    Example: mrope verify qwen3-vl --function my_port.rope:rotate
    Example: mrope verify qwen3-vl --write-probe in.safetensors
             mrope verify qwen3-vl --probe in.safetensors --outputs out.safetensors
    Example: mrope verify qwen2.5-vl --write-position-probe prompts.safetensors
    """
    for_code = {"--function": function, "--positions": positions, "--dtype": dtype, "--device": device}
    for_checks: dict[str, object] = {**for_code, "--probe": probe, "--outputs": outputs}
    for_x = {"--heads": heads, "--max-position": max_position}
    if (path := write_position_probe) is not None:
        refuse_beside("--write-position-probe", {**for_checks, **for_x, "--write-probe": write_probe})
        shapes = mrope.write_probe(model, path, positions=True, vision=vision, overwrite=force)
        printing.show({"probe": path, **shapes} if json else _steps(path, _position_probe_steps(shapes)))
        return
    if write_probe is not None:
        refuse_beside("--write-probe", for_checks)
        shapes = mrope.write_probe(
            model, write_probe, vision=vision, heads=heads, max_position=max_position, overwrite=force
        )
        printing.show(
            {"probe": write_probe, **shapes} if json else _steps(write_probe, _rotation_probe_steps(shapes))
        )
        return
    if probe is not None and outputs is not None:
        refuse_beside("--outputs", {**for_code, **for_x})
        report = mrope.verify_outputs(model, probe, outputs, vision=vision)
    elif probe is not None or outputs is not None:
        raise ValueError("--probe and --outputs go together; to make a probe, use --write-probe")
    else:
        import torch

        with redirect_stdout(sys.stderr):  # What the user's code prints must not spoil our JSON.
            report = mrope.verify(
                model,
                _imported(function),
                positions=_imported(positions),
                vision=vision,
                heads=heads,
                max_position=max_position,
                dtype=getattr(torch, dtype or "float32"),
                device=device or "cpu",
            )
    printing.show({"ok": report.ok, **vars(report)} if json else _tables(model, report))
    if not report.ok:
        raise Exit(FAULT_FOUND)


def _tables(name: str, result: "Report") -> Group:
    lines: list[RenderableType] = [*heading(name, result.wanted), ""]
    if result.found is not None:
        lines += [*heading(result.subject, result.found), ""]
    lines += [Text("Checked:", "bold"), bullets(result.checked), ""]
    if result.skipped:
        lines += [Text("Not checked:", "bold"), bullets(map(plain, result.skipped)), ""]
    warnings = warning_lines(name, result.warnings)
    if result.ok:
        return Group(*lines, Text(f"No fault found in {result.subject}.", "bold"), *warnings)
    table = new_table("cause", "what happens", left=2)
    table.columns[0].no_wrap = True
    for fault in result.faults:
        table.add_row(fault.cause, fault.message)
    title = Text(f"{format_count(len(result.faults), 'fault')} in {result.subject}:", "bold")
    return Group(*lines, title, table, *warnings)


def _rotation_probe_steps(shapes: dict[str, list[int]]) -> list[str]:
    return [
        f"x is float32 {shapes['x']}: batch, seq, heads, dim",
        f"ids is int64 {shapes['ids']}: the axes t, h and w, batch, seq",
        "rotate x as queries, in one call and with no norm",
        "save the result as y in a safetensors file, in the shape of x",
    ]


def _position_probe_steps(shapes: dict[str, list[int]]) -> list[str]:
    cases = dict.fromkeys(name.partition(".")[0] for name in shapes)
    return [
        f"it holds CASE.input_ids and the other keys of a processor's batch, for {format_list(cases)}",
        "place each case, and save CASE.ids in a safetensors file: axes, batch, seq",
        "save CASE.deltas too, one a row, to have the decoding offsets checked",
        "leave the padded cases out if your port takes one prompt at a time",
    ]


def _steps(path: str, steps: list[str]) -> Group:
    last = "run verify again, with --probe for this file and --outputs for that one"
    return Group(Text(f"Wrote {plain(path)}.", "bold"), bullets([*steps, last]))


def _imported(name: str | None) -> Any:
    """As with `python -m`, modules are looked for in the current folder first."""
    if name is None:
        return None
    if not all(name.partition(":")):
        raise ValueError(f"a function must be given as module:function, such as my_port:rotate; got {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name!r} cannot be imported ({format_error(error)})") from error
