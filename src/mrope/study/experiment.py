"""`run_study`: tune each layout, then train it on each task and seed that a folder does not hold yet."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mrope.analysis.devices import read_device
from mrope.experiments.resuming import Progress, add_to_folder, read_folder
from mrope.experiments.workers import count_cores, run_in_workers
from mrope.schemes.files import FilePath
from mrope.schemes.formats import json_fields
from mrope.spec.numbers import check_int
from mrope.study.encodings import BUILT_IN, Layouts, read_encodings
from mrope.study.results import Results, Settings
from mrope.study.tasks import TASKS
from mrope.study.training import CANDIDATES, TUNING_SEED, Job, perform, tune

MAX_SEEDS, MAX_STEPS, MAX_WORKERS = 100, 1_000_000, 64
_DEFAULT_WORKERS = 8  # Each loads its own torch.


class Preset(NamedTuple):
    steps: int
    seeds: int
    test_videos: int
    trials: int
    long_steps: int


PRESETS = {
    "smoke": Preset(steps=5, seeds=1, test_videos=4, trials=2, long_steps=1),
    "quick": Preset(steps=1000, seeds=3, test_videos=64, trials=2, long_steps=50),
    "full": Preset(steps=2000, seeds=4, test_videos=256, trials=5, long_steps=200),
}


def run_study(
    folder: FilePath,
    layouts: Layouts = BUILT_IN,
    *,
    preset: str = "quick",
    tasks: Sequence[str] = tuple(TASKS),
    steps: int | None = None,
    seeds: int | None = None,
    seed: int = 0,
    trials: int | None = None,
    long_steps: int | None = None,
    device: str | None = None,
    workers: int | None = 1,
    progress: Progress = lambda done, total, latest: None,
) -> Results:
    """Run `seeds` seeds from `seed` on, saving each run as it ends. Returns all that `folder` then holds.

    Each layout first tries `trials` sets of learning rates on each task. After its tests, a model trains for
    `long_steps` more at 16 times the length. Both default to the folder's, or else to the preset's.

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
    seed = check_int("seed", seed, 0, TUNING_SEED - MAX_SEEDS)
    saved = read_folder(folder, Results)
    budget = saved.settings if saved else usual
    trials = check_int("trials", budget.trials if trials is None else trials, 1, len(CANDIDATES))
    long_steps = check_int(
        "long_steps", budget.long_steps if long_steps is None else long_steps, 0, MAX_STEPS
    )
    device = str(read_device(device))
    if workers is None:
        workers = min(count_cores(), _DEFAULT_WORKERS) if device == "cpu" else 1
    workers = check_int("workers", workers, 1, MAX_WORKERS)
    encodings, heads, head_dim = read_encodings(layouts)

    settings = Settings(steps, usual.test_videos, heads, head_dim, trials, long_steps)
    # Lists for tuples, as when they are read back.
    definitions = json.loads(json.dumps(encodings, default=json_fields))
    results = add_to_folder(folder, Results(settings, definitions))
    cells = [
        Job(task, layout, encodings[layout], settings, device)
        for task, layout in product(dict.fromkeys(tasks), encodings)
    ]
    results = _tune(folder, results, cells if trials > 1 else [], workers, progress)
    best = {(each.task, each.layout): each.best for each in results.tunings}
    jobs = [
        replace(cell, seed=each_seed, candidate=best.get((cell.task, cell.layout), 0))
        for each_seed, cell in product(range(seed, seed + seeds), cells)
    ]
    return _train(folder, results, jobs, workers, progress)


def _tune(folder: FilePath, results: Results, wanted: list[Job], workers: int, progress: Progress) -> Results:
    finished = {(each.task, each.layout) for each in results.tunings}
    jobs = [job for job in wanted if (job.task, job.layout) not in finished]
    if jobs:
        progress(len(wanted) - len(jobs), len(wanted), f"tuned so far; tuning on {jobs[0].device}")
    with closing(run_in_workers(tune, jobs, workers)) as tunings:
        for done, each in enumerate(tunings, len(wanted) - len(jobs) + 1):
            results = add_to_folder(folder, replace(results, tunings=(*results.tunings, each)))
            progress(done, len(wanted), f"{each.task}, {each.layout}, tuned: {max(each.percents)}%")
    return results


def _train(
    folder: FilePath, results: Results, wanted: list[Job], workers: int, progress: Progress
) -> Results:
    finished = {run.key for run in results.runs}
    jobs = [job for job in wanted if (job.task, job.layout, job.seed) not in finished]
    progress(len(wanted) - len(jobs), len(wanted), f"runs finished so far; training on {wanted[0].device}")
    with closing(run_in_workers(perform, jobs, workers)) as runs:
        for done, run in enumerate(runs, len(wanted) - len(jobs) + 1):
            results = add_to_folder(folder, replace(results, runs=(*results.runs, run)))
            progress(
                done, len(wanted), f"{run.task}, {run.layout}, seed {run.seed}: {run.accuracy['1x']:.0%}"
            )
    return results
