"""`mrope bench`."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Group
from rich.text import Text
from typer import Option

import mrope
from mrope.analysis.formatting import format_number
from mrope.cli import printing
from mrope.cli.options import Device, Dtype, Json, Model, numbers
from mrope.cli.printing import plain
from mrope.cli.tables import new_table

if TYPE_CHECKING:
    from mrope.analysis.bench import Bench


def bench(
    model: Model,
    tokens: Annotated[str, Option(metavar="N,N,...", help="The lengths to time.")] = "1,256,2048",
    heads: Annotated[str | None, Option(metavar="Q,KV", help="Head counts.  [default: the model's]")] = None,
    dtype: Annotated[Dtype, Option(help="The dtype of q and k.")] = "bfloat16",
    device: Device = None,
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
    printing.show(result if json else _tables(model, result))


def _tables(name: str, result: "Bench") -> Group:
    table = new_table("tokens", *result.timings[0].seconds, "speed-up", left=0)
    for timing in result.timings:
        times = (format_number(seconds * 1e6) for seconds in timing.seconds.values())
        table.add_row(f"{timing.tokens:,}", *times, f"{timing.speed_up:.1f}x")
    shape = "{} + {} heads of {}".format(*result.heads, result.head_dim)
    return Group(
        Text.assemble((plain(name), "bold"), f": {result.work}; {shape} in {result.dtype}"),
        Text(f"{result.machine}, {result.kernel} kernel"),
        table,
        Text("Median microseconds a call. The speed-up is over the fastest of the others.", "dim"),
        Text(result.caveat),
    )
