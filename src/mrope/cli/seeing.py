"""`inspect`, `compare`, `positions` and `explain`. Each imports what it needs, so that help comes at once."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import mrope
from mrope.cli.options import SOURCES, Force, Json, Length, Model, Plot, Vision, numbers

if TYPE_CHECKING:
    from mrope.analysis.spectrum import Spectrum

Figure = Annotated[
    Literal["periods", "similarity", "frame"] | None,
    Option(
        help="What --plot draws: period by pair (the default), similarity by distance, or within a frame."
    ),
]


def inspect(
    model: Model,
    vision: Vision = False,
    length: Length = None,
    plot: Plot = None,
    figure: Figure = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show which pairs each axis gets, and what their periods mean.

    \b
    Example: mrope inspect qwen2.5-vl --plot periods.png
    """
    from mrope.cli import printing, tables

    spectrum = mrope.spectrum(model, vision=vision, length=length)
    _draw({model: spectrum}, figure, plot, force)
    printing.show(spectrum if json else tables.spectrum(model, spectrum))


def compare(
    models: Annotated[list[str], Argument(metavar="MODEL", help=f"Two to eight models. {SOURCES}")],
    vision: Vision = False,
    length: Length = None,
    plot: Plot = None,
    figure: Figure = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show models side by side, and how each differs from the first.

    \b
    Example: mrope compare qwen2.5-vl qwen3-vl --plot both.svg --figure similarity
    """
    from mrope.cli import printing, tables

    comparison = mrope.compare(models, vision=vision, length=length)
    _draw(dict(zip(models, comparison.spectra, strict=True)), figure, plot, force)
    printing.show({"models": models, **vars(comparison)} if json else tables.comparison(models, comparison))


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
    from mrope.analysis.layout import PICTURES
    from mrope.cli import printing, tables
    from mrope.schemes.files import check_target

    if plot is not None:
        check_target(plot, PICTURES, force)
    trace = mrope.trace(model, parts, fps=fps, frame_gap=frame_gap)
    if plot is not None:
        from mrope.analysis import plots

        plots.save(plots.ids(trace, model), plot, overwrite=force)
    summary = {name: value for name, value in vars(trace).items() if name != "positions"}
    printing.show(summary if json else tables.trace(trace))


def explain(
    model: Annotated[str | None, Argument(metavar="MODEL", help=SOURCES)] = None,
    vector: Annotated[str | None, Option(metavar="X,X,...", help="A number for each channel.")] = None,
    position: Annotated[str | None, Option(metavar="T,H,W", help="Three numbers, or one for all.")] = None,
    head: Annotated[int, Option(help="The KV head, where whole heads are given to the axes.")] = 0,
    vision: Vision = False,
    json: Json = False,
) -> None:
    """Rotate one vector, pair by pair.

    Without a model, it is 1,0,2,1,0,3 at position 1, under 1D RoPE with base 10,000 and adjacent pairs. With
    one, it is all ones at 1,2,3.

    \b
    Example: mrope explain qwen3-vl --position 5,9,12
    """
    from mrope.cli import printing, tables

    explanation = mrope.explain(
        model,
        None if vector is None else numbers("--vector", vector, float),
        None if position is None else numbers("--position", position, float),
        vision=vision,
        head=head,
    )
    printing.show(explanation if json else tables.explanation(explanation))


def _draw(spectra: "dict[str, Spectrum]", figure: str | None, path: str | None, force: bool) -> None:
    if path is not None:
        from mrope.analysis import plots

        drawn = getattr(plots, figure or "periods")({name: each.spec for name, each in spectra.items()})
        plots.save(drawn, path, overwrite=force)
    elif figure is not None:
        raise ValueError("--figure needs --plot FILE")
