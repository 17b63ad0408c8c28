"""`mrope positions`."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Group
from rich.text import Text
from typer import Argument, Option

import mrope
from mrope.analysis.formatting import format_count
from mrope.analysis.specs import PICTURES
from mrope.cli import printing
from mrope.cli.options import Force, Json, Model, Plot
from mrope.cli.printing import plain
from mrope.cli.tables import format_position, new_table
from mrope.schemes.files import check_target

if TYPE_CHECKING:
    from mrope.analysis.trace import Trace


def positions(
    model: Model,
    parts: Annotated[list[str], Argument(metavar="PART", help="The prompt's parts, in order.")],
    fps: Annotated[float, Option(help="Frames sampled from each second of video.")] = 2.0,
    frame_gap: Annotated[
        int | None, Option(metavar="TOKENS", help="Text between two frames, where timestamps go there.")
    ] = None,
    plot: Plot = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show the t, h and w ids of each part of a prompt.

    \b
    A part is one of:
      12                   text tokens, counting the markers around images and video
      photo.jpg, clip.mp4  a file, resized by the model's processor (needs mrope[hf])
      image:1920x1080      the same for a width and height in pixels
      video:1280x720:90s   the same for a video of that size and length
      grid:9x16            an image of 9 rows of 16 tokens
      grid:4x9x16          a video of 4 such frames

    \b
    Example: mrope positions qwen2.5-vl 15 video:1280x720:90s 8 --fps 1
    """
    if plot is not None:
        check_target(plot, PICTURES, force)
    trace = mrope.trace(model, parts, fps=fps, frame_gap=frame_gap)
    if plot is not None:
        from mrope.analysis import plots

        plots.save(plots.ids(trace, model), plot, overwrite=force)
    summary = {name: value for name, value in vars(trace).items() if name != "positions"}
    printing.show(summary if json else _tables(trace))


def _tables(result: "Trace") -> Group:
    axes = list(result.segments[0].ranges)
    table = new_table("part", "kind", "grid", "tokens", *(axes if len(axes) > 1 else ["position"]), left=3)
    for segment in result.segments:
        grid = segment.grid or ()
        sides = grid[1:] if segment.kind == "image" else grid
        ranges = (_range(low, high) for low, high in segment.ranges.values())
        table.add_row(
            plain(segment.part), segment.kind, "x".join(map(str, sides)), f"{segment.tokens:,}", *ranges
        )
    following, delta = format_position(result.next), format_position(result.delta)
    lines = [f"{format_count(result.tokens, 'token')}. Next position {following}, delta {delta}."]
    if between := sum(segment.text_between for segment in result.segments):
        lines.append(
            f"Video includes {format_count(between, 'token')} of timestamps and markers between frames."
        )
    return Group(table, *map(Text, lines))


def _range(low: float, high: float) -> str:
    return format_position(low) if low == high else f"{format_position(low)}..{format_position(high)}"
