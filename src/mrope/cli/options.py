"""The arguments that several commands share."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

SOURCES = "A preset such as qwen3-vl, a hub id, a checkpoint's folder, or a config or saved scheme in JSON."

Model = Annotated[str, Argument(metavar="MODEL", help=SOURCES)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Vision = Annotated[bool, Option("--vision", help="Take the vision tower, not the language model.")]
Length = Annotated[
    int | None, Option(metavar="STEPS", help="The call's length, for a scaling that depends on it.")
]
Plot = Annotated[str | None, Option(metavar="FILE", help="Also draw a .png or .svg. Needs mrope[plot].")]
Figure = Annotated[
    Literal["periods", "similarity", "frame"] | None,
    Option(
        help="What --plot draws: period by pair (the default), similarity by distance, or within a frame."
    ),
]
Dtype = Literal["float32", "bfloat16", "float16"]
Device = Annotated[str | None, Option(help="cpu or cuda.  [default: cuda if there is one]")]
Precision = Annotated[
    Literal["float32", "bfloat16"] | None,
    Option(help="To compute in.  [default: bfloat16 on a GPU, float32 on a CPU]"),
]
Force = Annotated[bool, Option("--force", help="Replace the file to be written if it exists.")]


def given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def numbers[Number: (int, float)](option: str, text: str, kind: type[Number]) -> list[Number]:
    try:
        return [kind(number) for number in text.split(",")]
    except ValueError:
        what = "integers" if kind is int else "numbers"
        raise ValueError(f"{option} must be {what} joined by commas, such as 8,2; got {text!r:.80}") from None


def refuse_beside(mode: str, others: dict[str, object]) -> None:
    for option, value in others.items():
        if value is not None:
            raise ValueError(f"{option} has no use beside {mode}")
