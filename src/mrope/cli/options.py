"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

SOURCES = "A preset such as qwen3-vl, a hub id, a checkpoint's folder, or a config or saved scheme in JSON."

Model = Annotated[str, Argument(metavar="MODEL", help=SOURCES)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Vision = Annotated[bool, Option("--vision", help="Take the vision tower, not the language model.")]
Length = Annotated[
    int | None, Option(metavar="STEPS", help="The call's length, for a scaling that depends on it.")
]
Plot = Annotated[str | None, Option(metavar="FILE", help="Also draw a .png or .svg. Needs mrope[plot].")]
Force = Annotated[bool, Option("--force", help="Replace the file to be written if it exists.")]
