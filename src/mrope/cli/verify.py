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
from mrope.analysis.formatting import format_count, format_error
from mrope.cli import printing
from mrope.cli.options import (
    Dtype,
    Force,
    Json,
    Model,
    Vision,
    refuse_beside,
)
from mrope.cli.printing import plain
from mrope.cli.tables import bullets, heading, new_table

if TYPE_CHECKING:
    from mrope.verification.report import Report

FAULT_FOUND = 1
Code = "MODULE:FUNCTION"


def verify(
    model: Model,
    function: Annotated[str | None, Option(metavar=Code, help="Your rotation, fn(x, ids).")] = None,
    positions: Annotated[
        str | None, Option(metavar=Code, help="Your position rule, fn(batch) -> ids.")
    ] = None,
    write_probe: Annotated[
        str | None, Option(metavar="FILE", help="Write x and ids as .safetensors.")
    ] = None,
    probe: Annotated[str | None, Option(metavar="FILE", help="The probe that your port rotated.")] = None,
    outputs: Annotated[str | None, Option(metavar="FILE", help="What it made of x, saved as y.")] = None,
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
    """
    for_code = {"--function": function, "--positions": positions, "--dtype": dtype, "--device": device}
    if write_probe is not None:
        refuse_beside("--write-probe", {**for_code, "--probe": probe, "--outputs": outputs})
        shapes = mrope.write_probe(
            model, write_probe, vision=vision, heads=heads, max_position=max_position, overwrite=force
        )
        printing.show({"probe": write_probe, **shapes} if json else _probe_steps(write_probe, shapes))
        return
    if probe is not None and outputs is not None:
        refuse_beside("--outputs", {**for_code, "--heads": heads, "--max-position": max_position})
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


def _tables(name: str, shown: "Report") -> Group:
    lines: list[RenderableType] = [*heading(name, shown.wanted), ""]
    if shown.found is not None:
        lines += [*heading(shown.subject, shown.found), ""]
    lines += [Text("Checked:", "bold"), bullets(shown.checked), ""]
    if shown.ok:
        return Group(*lines, Text(f"No fault found in {shown.subject}.", "bold"))
    table = new_table("cause", "what happens", left=2)
    table.columns[0].no_wrap = True
    for fault in shown.faults:
        table.add_row(fault.cause, fault.message)
    return Group(
        *lines, Text(f"{format_count(len(shown.faults), 'fault')} in {shown.subject}:", "bold"), table
    )


def _probe_steps(path: str, shapes: dict[str, list[int]]) -> Group:
    steps = [
        f"x is float32 {shapes['x']}: batch, seq, heads, dim",
        f"ids is int64 {shapes['ids']}: the axes t, h and w, batch, seq",
        "rotate x as queries, in one call and with no norm",
        "save the result as y in a safetensors file, in the shape of x",
        "run verify again, with --probe for this file and --outputs for that one",
    ]
    return Group(Text(f"Wrote {plain(path)}.", "bold"), bullets(steps))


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
