"""What a study found, and the JSON that holds it."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from mrope.experiments.intervals import Score, summarise
from mrope.experiments.resuming import MAX_SEED, check_same_settings, join_definitions, reading, to_json
from mrope.schemes import scheme
from mrope.schemes.formats import Format
from mrope.spec.numbers import check_float, check_int
from mrope.study.encodings import MAX_LAYOUTS
from mrope.study.tasks import TASKS, TESTS

# A new field of Settings, Run or Encoding needs a new version, and a migration that adds it. If the tasks,
# the model or its training change, older runs no longer compare, and the migration must raise a ValueError.
FORMAT = Format("mrope-study", 2, {1: lambda saved: {**saved, "scheme_version": 1}})


@dataclass(frozen=True)
class Settings:
    """What all runs of a study share."""

    steps: int
    test_videos: int
    heads: int
    head_dim: int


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

    def scores(self) -> dict[str, dict[str, dict[str, Score]]]:
        """By task, layout and test."""
        groups: dict[str, dict[str, list[Run]]] = {}
        for run in self.runs:
            groups.setdefault(run.task, {}).setdefault(run.layout, []).append(run)
        return {
            task: {
                layout: {test: summarise([run.accuracy[test] for run in runs]) for test in TESTS}
                for layout, runs in by_layout.items()
            }
            for task, by_layout in groups.items()
        }

    def joined(self, other: "Results") -> Self:
        """The runs of both, in an order that does not depend on which finished first."""
        check_same_settings(self.settings, other.settings)
        layouts = join_definitions("layout", self.layouts, other.layouts, MAX_LAYOUTS)
        runs = sorted(
            {run.key: run for run in (*other.runs, *self.runs)}.values(),
            key=lambda run: (list(TASKS).index(run.task), list(layouts).index(run.layout), run.seed),
        )
        return replace(self, layouts=layouts, runs=tuple(runs))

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
                runs = tuple(_checked(Run(**run), layouts) for run in document["runs"])
                return cls(Settings(**document["settings"]), layouts, runs)
        raise ValueError(f"its layouts are of the newer scheme version {version}; upgrade mrope")


def _upgraded(definition: dict[str, Any], version: object) -> dict[str, Any]:
    """A layout's definition holds parts of a scheme, so it takes the migrations of the scheme format."""
    if definition["spec"] is None:
        return definition
    parts = {"text": definition["spec"], "vision": None, "rule": None, "layout": definition["layout"]}
    parts = scheme.FORMAT.upgrade({"format": scheme.FORMAT.name, "version": version, "origin": None, **parts})
    return {**definition, "spec": parts["text"], "layout": parts["layout"]}


def _checked(run: Run, layouts: dict[str, Any]) -> Run:
    if run.task not in TASKS or run.layout not in layouts:
        raise ValueError("a run names an unknown task or layout")
    check_int("seed", run.seed, 0, MAX_SEED)
    check_float("seconds", run.seconds)
    if not all(0 <= check_float("accuracy", run.accuracy[test]) <= 1 for test in TESTS):
        raise ValueError("an accuracy is not from 0 to 1")
    return run
