"""What an evaluation found, and the JSON that holds it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from mrope.analysis.formatting import format_list
from mrope.evaluation.tasks import TASKS
from mrope.experiments.intervals import Score, summarise_answers
from mrope.experiments.resuming import check_same_settings, join_definitions, reading, to_json
from mrope.schemes.formats import Format
from mrope.spec.numbers import check_float, check_int

# A new field of Settings, Run or Answer needs a new version, and a migration that adds it. If the tasks
# change, older runs no longer compare, and the migration must raise a ValueError.
FORMAT = Format("mrope-evaluation", 1, {})
MAX_MODELS, MAX_FRAMES, MAX_TRIALS = 16, 4096, 1024
DEPTHS = ("start", "middle", "end")
Scores = dict[str, dict[str, dict[int, Score]]]  # By task, model and number of frames.


@dataclass(frozen=True)
class Settings:
    """What all runs of an evaluation share. `footage` is a digest of the user's frames."""

    seed: int
    dtype: str
    footage: str | None


@dataclass(frozen=True)
class Answer:
    log_likelihoods: list[float]  # Of each option.
    right: int
    depth: float

    @property
    def is_right(self) -> bool:
        return self.log_likelihoods.index(max(self.log_likelihoods)) == self.right


@dataclass(frozen=True)
class Run:
    """One video. In a control, nothing was planted."""

    task: str
    model: str
    frames: int
    control: bool
    trial: int
    answers: list[Answer]
    seconds: float

    @property
    def key(self) -> tuple[str, str, int, bool, int]:
        return self.task, self.model, self.frames, self.control, self.trial


@dataclass(frozen=True)
class Results:
    """`models` has a digest of each model's weights and rotation."""

    settings: Settings
    models: dict[str, str]
    runs: tuple[Run, ...] = ()

    @property
    def empty(self) -> bool:
        return not self.runs

    def scores(self, control: bool = False) -> Scores:
        """Accuracy with its 95% interval, by task, model and number of frames."""
        return self._summarise(control, lambda answer: True)

    def scores_by_depth(self) -> dict[str, Scores]:
        """The same for the content in each third of the video."""
        return {
            name: self._summarise(False, lambda answer, third=third: min(int(3 * answer.depth), 2) == third)  # type: ignore[misc]
            for third, name in enumerate(DEPTHS)
        }

    def warnings(self) -> list[str]:
        """What a reader must know before drawing conclusions."""
        lines, controls = [], self.scores(control=True)
        for task, by_model in self.scores().items():
            chance = TASKS[task].chance
            shortest = {model: by_frames[min(by_frames)] for model, by_frames in by_model.items()}
            if at_chance := [
                model for model, each in shortest.items() if each.mean - (each.reach or 0) <= chance
            ]:
                lines.append(
                    f"{task}: not above chance even on the shortest video for {format_list(at_chance)}, "
                    "so it shows nothing about length there"
                )
            for model, by_frames in controls.get(task, {}).items():
                if any(abs(each.mean - chance) > (each.reach or 0) for each in by_frames.values()):
                    lines.append(
                        f"{task}: the control of {model} is not at chance, so do not trust this task"
                    )
        return lines

    def joined(self, other: "Results") -> Self:
        """The runs of both, in an order that does not depend on which finished first."""
        check_same_settings(self.settings, other.settings)
        models = join_definitions("model", self.models, other.models, MAX_MODELS)
        runs = sorted(
            {run.key: run for run in (*other.runs, *self.runs)}.values(),
            key=lambda run: (list(TASKS).index(run.task), list(models).index(run.model), run.key),
        )
        return replace(self, models=models, runs=tuple(runs))

    def to_dict(self) -> dict[str, Any]:
        summary = {
            "scores": self.scores(),
            "controls": self.scores(control=True),
            "scores_by_depth": self.scores_by_depth(),
            "warnings": self.warnings(),
        }
        return FORMAT.stamp({**asdict(self), **summary})

    def to_json(self) -> str:
        return to_json(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        with reading(text, FORMAT, "an evaluation") as document:
            models = dict(document["models"])
            runs = tuple(_read_run(run, models) for run in document["runs"])
            return cls(Settings(**document["settings"]), models, runs)

    def _summarise(self, control: bool, counts: Callable[[Answer], bool]) -> Scores:
        groups: dict[Any, list[list[bool]]] = {}
        for run in self.runs:
            if run.control == control and (trial := [each.is_right for each in run.answers if counts(each)]):
                groups.setdefault((run.task, run.model, run.frames), []).append(trial)
        scores: Scores = {}
        for (task, model, frames), trials in groups.items():
            scores.setdefault(task, {}).setdefault(model, {})[frames] = summarise_answers(trials)
        return scores


def _read_run(saved: dict[str, Any], models: dict[str, str]) -> Run:
    run = Run(**{**saved, "answers": [Answer(**answer) for answer in saved["answers"]]})
    if run.task not in TASKS or run.model not in models or not isinstance(run.control, bool):
        raise ValueError("a run names an unknown task or model")
    check_int("frames", run.frames, 1, MAX_FRAMES)
    check_int("trial", run.trial, 0, MAX_TRIALS)
    check_float("seconds", run.seconds)
    for answer in run.answers:
        check_int("right", answer.right, 0, len(answer.log_likelihoods) - 1)
        for number in (answer.depth, *answer.log_likelihoods):
            check_float("each depth and log-likelihood", number)
    return run
