"""`verify` and `bench`. Each imports what it needs, so that help comes at once."""

import os
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any, Literal

from typer import Exit, Option

import mrope
from mrope.analysis.words import cause_of
from mrope.cli.options import Force, Json, Model, Vision, numbers, refuse_beside

FAULT_FOUND = 1

Dtype = Literal["float32", "bfloat16", "float16"]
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
    from mrope.cli import printing, tables

    for_code = {"--function": function, "--positions": positions, "--dtype": dtype, "--device": device}
    if write_probe is not None:
        refuse_beside("--write-probe", {**for_code, "--probe": probe, "--outputs": outputs})
        shapes = mrope.write_probe(
            model, write_probe, vision=vision, heads=heads, max_position=max_position, overwrite=force
        )
        printing.show({"probe": write_probe, **shapes} if json else tables.probe(write_probe, shapes))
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
    printing.show({"ok": report.ok, **vars(report)} if json else tables.report(model, report))
    if not report.ok:
        raise Exit(FAULT_FOUND)


def bench(
    model: Model,
    tokens: Annotated[str, Option(metavar="N,N,...", help="The lengths to time.")] = "1,256,2048",
    heads: Annotated[str | None, Option(metavar="Q,KV", help="Head counts.  [default: the model's]")] = None,
    dtype: Annotated[Dtype, Option(help="The dtype of q and k.")] = "bfloat16",
    device: Annotated[str | None, Option(help="cpu or cuda.  [default: cuda if there is one]")] = None,
    norm: Annotated[bool | None, Option(help="Include a QK norm.  [default: as the model does]")] = None,
    backward: Annotated[bool, Option("--backward", help="Time the backward pass too.")] = False,
    compiled: Annotated[bool, Option(help="Include torch.compile, which is slow to start.")] = True,
    seconds: Annotated[float, Option(help="How long each length is timed.")] = 1.0,
    json: Json = False,
) -> None:
    """Time our rotation beside eager and compiled PyTorch.

    \b
    Example: mrope bench qwen3-vl --tokens 1,4096
    """
    import torch

    from mrope.cli import printing, tables

    with printing.progress_bar() as progress:
        result = mrope.bench(
            model,
            numbers("--tokens", tokens, int),
            heads=None if heads is None else numbers("--heads", heads, int),
            dtype=getattr(torch, dtype),
            device=device,
            norm=norm,
            backward=backward,
            compiled=compiled,
            seconds=seconds,
            progress=progress,
        )
    printing.show(result if json else tables.bench(model, result))


def _imported(name: str | None) -> Any:
    """As with `python -m`, modules are looked for in the current folder first."""
    import pkgutil

    if name is None:
        return None
    if not all(name.partition(":")):
        raise ValueError(f"a function must be given as module:function, such as my_port:rotate; got {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name!r} cannot be imported ({cause_of(error)})") from error
