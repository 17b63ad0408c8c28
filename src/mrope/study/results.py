"""What a study found, and the JSON that holds it."""

from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, Self

from mrope.experiments.intervals import Score, summarise
from mrope.experiments.resuming import MAX_SEED, check_same_settings, join_definitions, reading, to_json
from mrope.schemes import scheme
from mrope.schemes.formats import Document, Format
from mrope.spec.numbers import check_float, check_int, check_list
from mrope.study.encodings import MAX_LAYOUTS
from mrope.study.tasks import EXTENSION_TESTS, TASKS, TESTS


def _without_tuning(saved: Document) -> Document:
    """Version 2 trained every layout with the first candidate, and at the short length only."""
    return {**saved, "settings": {**saved["settings"], "trials": 1, "long_steps": 0}, "tunings": []}


# A new field of Settings, Run or Encoding needs a new version, and a migration that adds it. If the tasks,
# the model or its training change, older runs no longer compare, and the migration must raise a ValueError.
FORMAT = Format("mrope-study", 3, {1: lambda saved: {**saved, "scheme_version": 1}, 2: _without_tuning})


@dataclass(frozen=True)
class Settings:
    """What all runs of a study share."""

    steps: int
    test_videos: int
    heads: int
    head_dim: int
    trials: int
    long_steps: int


@dataclass(frozen=True)
class Tuning:
    """The accuracy, in whole percent, of each candidate that a layout tried on a task."""

    task: str
    layout: str
    percents: list[int]

    @property
    def best(self) -> int:
        return self.percents.index(max(self.percents))


@dataclass(frozen=True)
class Run:
    """One trained model. `accuracy` is its share of right answers in each test."""

    task: str
    layout: str
    seed: int
    accuracy: dict[str, float]
    device: str
    seconds: float

    @property
    def key(self) -> tuple[str, str, int]:
        return self.task, self.layout, self.seed


@dataclass(frozen=True)
class Results:
    """`layouts` has each layout's definition, so that a name cannot come to stand for two things."""

    settings: Settings
    layouts: dict[str, Any]
    runs: tuple[Run, ...] = ()
    tunings: tuple[Tuning, ...] = ()

    @property
    def empty(self) -> bool:
        return not self.runs and not self.tunings

    def scores(self) -> dict[str, dict[str, dict[str, Score]]]:
        """By task, layout and test. A test is left out unless every seed has it."""
        groups: dict[str, dict[str, list[Run]]] = {}
        for run in self.runs:
            groups.setdefault(run.task, {}).setdefault(run.layout, []).append(run)
        return {
            task: {
                layout: {
                    test: summarise([run.accuracy[test] for run in runs])
                    for test in (*TESTS, *EXTENSION_TESTS)
                    if all(test in run.accuracy for run in runs)
                }
                for layout, runs in by_layout.items()
            }
            for task, by_layout in groups.items()
        }

    def joined(self, other: "Results") -> Self:
        """The runs of both, in an order that does not depend on which finished first."""
        check_same_settings(self.settings, other.settings)
        layouts = join_definitions("layout", self.layouts, other.layouts, MAX_LAYOUTS)
        order = {cell: index for index, cell in enumerate(product(TASKS, layouts))}
        runs = {(order[run.task, run.layout], run.seed): run for run in (*other.runs, *self.runs)}
        tunings = {order[each.task, each.layout]: each for each in (*other.tunings, *self.tunings)}
        return replace(
            self,
            layouts=layouts,
            runs=tuple(runs[key] for key in sorted(runs)),
            tunings=tuple(tunings[key] for key in sorted(tunings)),
        )

    def to_dict(self) -> dict[str, Any]:
        return FORMAT.stamp(
            {"scheme_version": scheme.FORMAT.version, **asdict(self), "scores": self.scores()}
        )

    def to_json(self) -> str:
        return to_json(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        with reading(text, FORMAT, "a study") as document:
            version = document["scheme_version"]
            if not (isinstance(version, int) and version > scheme.FORMAT.version):
                layouts = {name: _upgraded(each, version) for name, each in dict(document["layouts"]).items()}
                runs = tuple(Run(**run) for run in document["runs"])
                tunings = tuple(Tuning(**each) for each in document["tunings"])
                results = cls(Settings(**document["settings"]), layouts, runs, tunings)
                _check(results)
                return results
        raise ValueError(f"its layouts are of the newer scheme version {version}; upgrade mrope")


def _upgraded(definition: dict[str, Any], version: object) -> dict[str, Any]:
    """A layout's definition holds parts of a scheme, so it takes the migrations of the scheme format."""
    if definition["spec"] is None:
        return definition
    parts = {"text": definition["spec"], "vision": None, "rule": None, "layout": definition["layout"]}
    parts = scheme.FORMAT.upgrade({"format": scheme.FORMAT.name, "version": version, "origin": None, **parts})
    return {**definition, "spec": parts["text"], "layout": parts["layout"]}


def _check(results: Results) -> None:
    finished: list[Run | Tuning] = [*results.runs, *results.tunings]
    if any(each.task not in TASKS or each.layout not in results.layouts for each in finished):
        raise ValueError("a run names an unknown task or layout")
    for run in results.runs:
        check_int("seed", run.seed, 0, MAX_SEED)
        check_float("seconds", run.seconds)
        if not all(0 <= check_float("accuracy", run.accuracy[test]) <= 1 for test in (*TESTS, *run.accuracy)):
            raise ValueError("an accuracy is not from 0 to 1")
    for tuning in results.tunings:
        for percent in check_list("percents", tuning.percents, 1, results.settings.trials):
            check_int("each of percents", percent, 0, 100)
