"""The commands as one program, and how its errors reach the user."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from mrope.analysis.formatting import printable
from mrope.cli.bench import bench
from mrope.cli.compare import compare
from mrope.cli.convert import convert
from mrope.cli.evaluate import evaluate
from mrope.cli.explain import explain
from mrope.cli.inspect import inspect
from mrope.cli.positions import positions
from mrope.cli.study import study
from mrope.cli.verify import verify

BAD_INPUT = 2

# Plain help: Rich's would take longer to load than all the rest.
app = typer.Typer(
    help="See what a rotary layout does, and check an implementation of it.",
    epilog="Example: mrope compare qwen2.5-vl qwen3-vl",
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect, compare, positions, explain, verify, bench, study, convert, evaluate):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # It is slow to load.

        print(f"mrope {version('mrope')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if `verify` found a fault, or 2 for bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    # These libraries would otherwise mix advice about other matters into our one line of stderr.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return app(list(arguments) or ["--help"], prog_name="mrope", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}. See --help."
    except (ValueError, ImportError, OSError) as error:
        message = str(error)
    print(f"mrope: {printable(message)}", file=sys.stderr)
    return BAD_INPUT
