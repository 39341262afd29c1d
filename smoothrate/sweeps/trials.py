"""A sweep whose fits the user makes: it hands out the draws, and scores the predictions."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from smoothrate._runkit.arrays import Floats, real_array
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, claim
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.storage import write_json
from smoothrate.estimators.factories import BUILT_IN, Values
from smoothrate.estimators.interface import Diverged, Factory, Task
from smoothrate.spaces.problems import Problem
from smoothrate.spaces.smoothness import Space
from smoothrate.sweeps.fits import Sample, risk_of, sampler_of
from smoothrate.sweeps.records import (
    Record,
    any_finished,
    fits_folder,
    set_aside,
    settings_stamp,
    write_record,
)
from smoothrate.sweeps.spec import Key, Spec, spec_for
from smoothrate.sweeps.sweep import Sweep

if TYPE_CHECKING:
    from torch.utils.data import TensorDataset

_log = logging.getLogger(__name__)
_SUBMITTED = "submitted"  # the fingerprint of such a fit


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One fit's draws, as `trials` hands them out.

    Arguments:
        n, repeat: The size of the sample, and which target it is of.
        x, y: The sample, as (n, length, channels) and (n, outputs).
        x_test: Fresh inputs, on which predictions are scored.
        task: The shapes, and a seed for your training.
        done: The names that the folder already had this fit of. Skip on it to resume a loop.
        submit: `submit(name, predictions)` scores and stores predictions for `x_test`, and returns
            their risk. If that differs from a stored one, the name's old fits are moved aside.
    """

    n: int
    repeat: int
    x: Floats = field(repr=False)
    y: Floats = field(repr=False)
    x_test: Floats = field(repr=False)
    task: Task = field(repr=False)
    done: frozenset[str]
    submit: Callable[[str, Any], float] = field(repr=False)

    def dataset(self) -> "TensorDataset":
        """`x` and `y` for a torch `DataLoader`, in single precision."""
        import torch

        parts = (torch.tensor(part, dtype=torch.float32) for part in (self.x, self.y))
        return torch.utils.data.TensorDataset(*parts)


class Submissions(Sweep):
    """The folder is locked only while a fit is stored, so that a loop may take its time."""

    def __init__(self, folder: Path, request: Values, problem: Space | Problem) -> None:
        super().__init__(folder, request, Resources(in_process=True), problem)
        self._given = problem.facts if isinstance(problem, Problem) else problem
        self._request, self._stored = request, self.records()
        self._submitted: dict[str, dict[Key, Record]] = {}
        if self._stored:
            self._check_problem(lambda work: work("cpu"), self._finished())

    def _factories(self, spec: Spec, listed: Any, named: Any) -> dict[str, Factory]:
        return {}

    def __iter__(self) -> Iterator[Trial]:
        for repeat, n in product(range(self.spec.repeats), self.spec.sizes):
            draws = self.spec.at(n)
            sampler = self.users_sampler or sampler_of(draws, draws.target(repeat))
            sample = Sample(draws=draws, sampler=sampler, n=n, repeat=repeat)
            _, task, x, y, fresh, truth = sample.draw("cpu")
            done = frozenset(e for e in self.spec.estimators if (e, n, repeat) in self._stored)
            submit = partial(self._submit, n, repeat, truth, time.perf_counter())
            yield Trial(
                n=n, repeat=repeat, x=x, y=y, x_test=fresh, task=task, done=done, submit=submit
            )
        if self._submitted:
            with claim(self.folder):
                self.write_report()

    def _admit(self, name: str) -> None:
        held = any_finished(self.folder, name)
        if name in BUILT_IN or (held and held["fingerprint"] != _SUBMITTED):
            raise InputError(f"{name!r} is the name of another estimator; submit under a new one")
        request = self._request | {"estimators": [name]}
        self.spec = spec_for(self.folder, request, self._given, partial(any_finished, self.folder))
        self._check_problem(lambda work: work("cpu"), self._finished())
        write_json(self.folder / CONFIG, self.config())
        self._submitted[name] = {}

    def _submit(
        self, n: int, repeat: int, truth: Floats, start: float, name: str, predictions: Any
    ) -> float:
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"the name is {name!r}; call submit(name, predictions)")
        if hasattr(predictions, "detach"):
            predictions = predictions.detach().cpu().double()
        array = real_array("predictions", predictions)
        if array.squeeze().shape != truth.squeeze().shape:
            raise InputError(f"predictions has shape {array.shape}; give {truth.shape}")
        key, seconds = Key(name, n, repeat), time.perf_counter() - start
        outcome: Values = {"status": "diverged", "reason": "the predictions are not finite"}
        with suppress(Diverged):
            outcome = {
                "status": "ok",
                "risk": risk_of(array.reshape(truth.shape), truth),
                "details": {},
            }
        origin = {"fingerprint": _SUBMITTED, "settings": settings_stamp(self.spec, n, None)}
        record = cast(Record, key._asdict() | outcome | origin | {"wall_seconds": seconds})
        with claim(self.folder):
            if name not in self._submitted:
                self._admit(name)
            self._keep(key, record)
        return outcome.get("risk", math.inf)

    def _keep(self, key: Key, record: Record) -> None:
        name, new = key.estimator, [record]
        earlier = self._submitted[name].get(key) or self._stored.get(key)
        self._submitted[name][key] = record
        if earlier and not np.isclose(earlier.get("risk", -1), record.get("risk", -1), 1e-6, 0):
            kept = set_aside(self.folder, fits_folder(self.folder, name))
            _log.warning("note: %s now predicts otherwise; its old fits are in %s", name, kept)
            self._stored = {k: held for k, held in self._stored.items() if k.estimator != name}
            new = list(self._submitted[name].values())
        (self.folder / RESULT).unlink(missing_ok=True)
        for each in new:
            write_record(self.folder, each)
