"""`run_study`: train a small model for each task, layout and seed that a folder does not hold yet."""

import json
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from typing import NamedTuple

from mrope.analysis.bench import read_device
from mrope.experiments.resuming import MAX_SEED, Progress, add_to_folder
from mrope.experiments.workers import count_cores, run_in_workers
from mrope.schemes.files import FilePath
from mrope.schemes.formats import json_fields
from mrope.spec.numbers import check_int
from mrope.study.encodings import BUILT_IN, Layouts, read_encodings
from mrope.study.results import Results, Settings
from mrope.study.tasks import TASKS
from mrope.study.training import Job, perform

MAX_SEEDS, MAX_STEPS, MAX_WORKERS = 100, 1_000_000, 64
_DEFAULT_WORKERS = 8  # Each loads its own torch.


class Preset(NamedTuple):
    steps: int
    seeds: int
    test_videos: int


PRESETS = {"smoke": Preset(5, 1, 4), "quick": Preset(1000, 3, 64), "full": Preset(2000, 6, 256)}


def run_study(
    folder: FilePath,
    layouts: Layouts = BUILT_IN,
    *,
    preset: str = "quick",
    tasks: Sequence[str] = tuple(TASKS),
    steps: int | None = None,
    seeds: int | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = 1,
    progress: Progress = lambda done, total, latest: None,
) -> Results:
    """Run `seeds` seeds from `seed` on, saving each run as it ends. Returns all that `folder` then holds.

    `workers=None` takes one process on a GPU, and otherwise one for each core, up to eight. With more than
    one, a script must make this call under `if __name__ == "__main__":`.
    """
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {preset!r:.80}")
    if not isinstance(tasks, list | tuple) or not tasks or any(task not in list(TASKS) for task in tasks):
        raise ValueError(f"tasks must be a list of some of {', '.join(TASKS)}; got {tasks!r:.80}")
    usual = PRESETS[preset]
    steps = check_int("steps", usual.steps if steps is None else steps, 1, MAX_STEPS)
    seeds = check_int("seeds", usual.seeds if seeds is None else seeds, 1, MAX_SEEDS)
    seed = check_int("seed", seed, 0, MAX_SEED - MAX_SEEDS)
    device = str(read_device(device))
    if workers is None:
        workers = min(count_cores(), _DEFAULT_WORKERS) if device == "cpu" else 1
    workers = check_int("workers", workers, 1, MAX_WORKERS)
    encodings, heads, head_dim = read_encodings(layouts)

    settings = Settings(steps, usual.test_videos, heads, head_dim)
    # Lists for tuples, as when they are read back.
    definitions = json.loads(json.dumps(encodings, default=json_fields))
    results = add_to_folder(folder, Results(settings, definitions))
    finished = {run.key for run in results.runs}
    wanted = list(product(range(seed, seed + seeds), dict.fromkeys(tasks), encodings))
    jobs = [
        Job(task, layout, each_seed, encodings[layout], settings, device)
        for each_seed, task, layout in wanted
        if (task, layout, each_seed) not in finished
    ]
    progress(len(wanted) - len(jobs), len(wanted), f"runs finished so far; training on {device}")
    with closing(run_in_workers(perform, jobs, workers)) as runs:
        for done, run in enumerate(runs, len(wanted) - len(jobs) + 1):
            results = add_to_folder(folder, Results(settings, results.layouts, (*results.runs, run)))
            progress(
                done, len(wanted), f"{run.task}, {run.layout}, seed {run.seed}: {run.accuracy['1x']:.0%}"
            )
    return results
