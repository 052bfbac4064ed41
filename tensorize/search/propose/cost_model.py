"""Predict which configurations are fast, with XGBoost.

MetaSchedule's own model guesses until it has 100 samples, and learns only from schedules, which
the records of other workloads do not have. This one learns from their stored features.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgboost

from tensorize.search.records.record import HARDWARE, Record, spell
from tensorize.search.task import Task

SETTINGS = {"nthread": 1, "base_score": 0.0, "max_bin": 64, "colsample_bynode": 0.2}
# Chosen by cross-validation over the catalog's shapes.
PRIOR = {"max_depth": 8, "eta": 0.06, "min_child_weight": 2, "subsample": 0.7}, 150
CORRECTION = {"max_depth": 4, "eta": 0.25, "min_child_weight": 0.1, "colsample_bynode": 0.4}, 25
# What a record of another device or thread count weighs, against one of ours.
FOREIGN_WEIGHT = 0.3


class Sample(NamedTuple):
    # Times compare only within a group.
    group: Hashable
    features: Sequence[float]
    ratio: float
    weight: float = 1.0


def _matrix(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """XGBoost refuses what float32 cannot hold, and an imported record may have any number."""
    return np.clip(np.array(rows, "float64"), -1e30, 1e30).astype("float32")


def _fit(samples: Sequence[Sample], settings: Any, seed: int, under: Any = None) -> Any:
    """Trees that predict speed as a share of the group's best, on top of those `under` them."""
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(x.group, len(numbers)) for x in samples])
    speeds, best = 1 / np.clip([x.ratio for x in samples], 1e-3, 1e3), np.zeros(len(numbers))
    np.maximum.at(best, groups, speeds)
    wanted = speeds / best[groups]
    # The order of the slow ones hardly matters.
    weights = np.array([x.weight for x in samples]) * np.maximum(wanted, 0.3) ** 2
    rows = _matrix([x.features for x in samples])
    if under is not None:
        wanted = wanted - under.inplace_predict(rows)

    def objective(predicted: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        # Each group has a level of its own, on which no tree should be spent.
        error = predicted - wanted
        level = np.bincount(groups, weights * error) / np.bincount(groups, weights)
        return weights * (error - level[groups]), weights

    parameters = SETTINGS | settings[0] | {"seed": seed}
    return xgboost.train(parameters, xgboost.DMatrix(rows, nthread=1), settings[1], obj=objective)


class CostModel:
    """One set of trees for all that was known before, and a small one for what these tasks add."""

    def __init__(
        self, tasks: Sequence[Task], others: Iterable[Record], device: str, threads: int, seed: int
    ) -> None:
        self._tasks, self._seed = tasks, seed
        self._conditions = (HARDWARE, device, threads)
        self._features: dict[tuple[str, str], list[float]] = {}
        by_width: dict[int, list[Record]] = defaultdict(list)
        for record in others:
            if record.evidence == HARDWARE and record.failure is None:
                by_width[len(record.features)].append(record)
        # Each kind of space has features of its own, and so trees of its own.
        kinds = {type(task.space): task for task in tasks}
        self._priors = {kind: self._train(task, by_width) for kind, task in kinds.items()}
        self._corrections: dict[type, Any] = {}

    def forget_corrections(self) -> None:
        """Call it when a task has new records."""
        self._corrections.clear()

    def has_learnt(self, task: Task) -> bool:
        return self._priors[type(task.space)] is not None or self._correction(task) is not None

    def scores(self, task: Task, configs: Sequence[Any]) -> np.ndarray:
        """Higher is faster. A difference of 0.1 is about a tenth of the best speed."""
        rows = _matrix([self._row(task, config) for config in configs])
        models = [
            x for x in (self._priors[type(task.space)], self._correction(task)) if x is not None
        ]
        return sum((x.inplace_predict(rows) for x in models if configs), np.zeros(len(configs)))

    def _row(self, task: Task, config: Any) -> list[float]:
        name = task.key, spell(config)
        if name not in self._features:
            self._features[name] = [self._conditions[2], *task.features(config)]
        return self._features[name]

    def _train(self, task: Task, by_width: Mapping[int, Sequence[Record]]) -> Any:
        """Features of another length are another kind of kernel's, or another release's."""
        samples = [
            Sample(
                (x.key, x.chip, x.conditions, x.in_model, spell(x.default_config or {})),
                [x.threads, *x.features],
                x.ratio,
                1.0 if x.conditions == self._conditions else FOREIGN_WEIGHT,
            )
            for x in by_width[len(task.features(task.default))]
        ]
        return _fit(samples, PRIOR, self._seed) if samples else None

    def _correction(self, task: Task) -> Any:
        kind = type(task.space)
        if kind not in self._corrections:
            samples = [
                Sample(x.key, self._row(x, config), ratio)
                for x in self._tasks
                if type(x.space) is kind and x.records
                for config, ratio in [
                    (x.default, 1.0),
                    *((record.config, record.ratio) for record in x.records.values()),
                ]
            ]
            prior = self._priors[kind]
            self._corrections[kind] = (
                _fit(samples, CORRECTION, self._seed, prior) if samples else None
            )
        return self._corrections[kind]
