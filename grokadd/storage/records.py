"""The JSON records of a run: a line of `metrics.jsonl`, and `result.json`."""

from typing import Any, NotRequired, TypedDict

from grokadd.analysis.progress_measures import FourierMeasures
from grokadd.analysis.scoring import Scores
from grokadd.tasks.task import Count


class SplitScores(TypedDict):
    accuracy: float  # the cells' accuracies, weighted by their sizes
    cells: dict[str, Count]
    loss: NotRequired[float]  # with a modulus; and on validation, under a recipe that stops early


class Evaluation(FourierMeasures):
    step: int
    epoch: float
    phase: int
    loss: float  # the mean over the steps since the evaluation before
    helix_r2: float
    weight_norm: NotRequired[float]  # of all parameters together; early folders lack it
    train: SplitScores
    validation: SplitScores
    test: SplitScores
    unmirrored: NotRequired[SplitScores]  # those of `test` whose mirror was not trained, if any


class RunResult(TypedDict):
    recipe: str
    status: str  # "finished", "stopped early" or "diverged"
    steps: int
    parameters: int
    test: Scores | None  # None if the run diverged
    helix: dict[str, Any] | None  # the fields of `HelixFit`
    produced_by: NotRequired[dict[str, Any]]  # a stamp of the settings; early folders lack it
    start: NotRequired[str | None]  # a digest of the source weights and embedding
    versions: dict[str, str]
    platform: str
    device: str
    ranks: int
    threads: int
    wall_seconds: float
