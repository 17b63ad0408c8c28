"""How long the commands take, from a new process to its end: `python -m benchmarks.cli`."""

import subprocess
import sys
from functools import partial

from benchmarks.timing import markdown_table, race

TARGETS = {
    "--help": "0.3 s",
    "verify --help": "0.3 s",
    "inspect qwen2.5-vl": "1 s",
    "compare qwen2.5-vl qwen3-vl": "1 s",
    "explain": "",
    "positions qwen3-vl 2 grid:2x3 2": "",
    "positions qwen3-vl 2 video:1280x720:3600s 2": "",
    "verify qwen2.5-vl": "",
}


def main():
    run = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    times = race({line: partial(run, [sys.executable, "-m", "mrope", *line.split()]) for line in TARGETS})
    rows = ([f"`mrope {line}`", f"{times[line]:.2f} s", target] for line, target in TARGETS.items())
    print(markdown_table(["Command", "Median", "Target"], rows))


if __name__ == "__main__":
    main()
