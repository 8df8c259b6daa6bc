"""The figures that sum up a matrix of scores, the scores taken during training, and a stream.

docs/reference.md defines them. Those of the scores during training follow De Lange et al. (arXiv 2205.13452).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

FIGURES: tuple[str, ...] = ('average', 'anytime', 'forgetting', 'worst_drop', 'bwt', 'fwt')
STABILITY_FIGURES = ('lowest', 'area')
CLASS_FIGURES = ('old_classes', 'new_classes', 'all_classes')


def to_json(value: float | np.ndarray) -> float | None:
    """A number as JSON can hold it: NaN becomes None."""
    return None if np.isnan(value) else float(value)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without NaNs; NaN where nothing is left."""
    with np.errstate(invalid='ignore'):
        return np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1)


def first_rows(columns: int, known: int) -> np.ndarray:
    """The row that learns each column, if the first row knows ``known`` of them and each later row one more."""
    return (np.arange(columns) - known + 1).clip(0)


def summarise(matrix: np.ndarray, known: int = 1) -> dict[str, np.ndarray]:
    """The summary figures of the matrices in the last two axes. A matrix of one row has learned all tasks at once."""
    rows, columns = matrix.shape[-2:]
    final = matrix[..., -1, :]
    average = mean_of_defined(final)
    if rows == 1:
        return dict.fromkeys(FIGURES, np.full_like(average, np.nan)) | dict(average=average, anytime=average)

    learned_in = first_rows(columns, known)
    each = np.arange(columns)
    seen = np.where(np.arange(rows)[:, None] >= learned_in, matrix, np.nan)
    best_so_far = np.fmax.accumulate(seen, axis=-2)
    drops = best_so_far[..., :-1, :] - matrix[..., 1:, :]
    return dict(
        average=average,
        anytime=mean_of_defined(mean_of_defined(seen)),
        forgetting=mean_of_defined(drops[..., -1, :]),
        worst_drop=np.maximum(np.fmax.reduce(drops, axis=(-2, -1)), 0),
        bwt=mean_of_defined((final - matrix[..., learned_in, each])[..., learned_in < rows - 1]),
        fwt=mean_of_defined(matrix[..., learned_in - 1, each][..., learned_in > 0]),
    )


def summary_of(matrix: list[list[float | None]], known: int = 1) -> dict[str, float | None]:
    """The summary figures of one matrix, as ``results.json`` holds them."""
    return {name: to_json(value) for name, value in summarise(np.array(matrix, dtype=float), known).items()}


def class_summary(final: np.ndarray) -> dict[str, float | None]:
    """What papers on new classes print, from the final score of each task (rows) and class (columns).

    The last task's classes are the new ones. There are no such figures unless each task has classes of its own.
    """
    is_scored = np.isfinite(final)
    if len(final) < 2 or not is_scored.any(1).all() or is_scored.sum(0).max() > 1:
        return {}
    parts = final[:-1], final[-1], final
    return {name: to_json(mean_of_defined(part.ravel())) for name, part in zip(CLASS_FIGURES, parts, strict=True)}


def summarise_stream(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """The figures of a matrix of test points by classes, in which every class counts from the first row."""
    figures = summarise(matrix, known=matrix.shape[-1])
    return dict(amca=figures['anytime'], **{name: figures[name] for name in FIGURES})


@dataclass(frozen=True)
class Point:
    """Each domain's score after some steps of a task."""

    task: int
    step: int
    is_end: bool  # taken after the methods ended the task, which may have changed the weights
    scores: list[float | None]


def run_steps(points: Sequence[Point], task_steps: Sequence[int]) -> list[int]:
    """Each point's step, counted from the start of the run."""
    return [sum(task_steps[: point.task]) + point.step for point in points]


def learned_at(points: Sequence[Point], known: int) -> list[int]:
    """For each domain, the index of the point that ends its task."""
    places = [(point.task, point.is_end) for point in points]
    rows = first_rows(len(points[0].scores), known)
    return [next(index for index, place in enumerate(places) if place >= (row, True)) for row in rows]


def stability(points: Sequence[Point], task_steps: Sequence[int], known: int) -> dict[str, list[float | None]]:
    """Each domain's lowest score since it was learned, and the area under its curve since then, divided by the steps.

    A domain of the last task has neither.
    """
    steps = np.array(run_steps(points, task_steps))
    scores = np.array([point.scores for point in points], float)
    figures: dict[str, list[float | None]] = {name: [] for name in STABILITY_FIGURES}
    for column, start in enumerate(learned_at(points, known)):
        curve = scores[start:, column]
        widths = np.diff(steps[start:])
        span = widths.sum()
        figures['lowest'].append(to_json(curve.min()) if span else None)
        figures['area'].append(to_json((curve[:-1] + curve[1:]) / 2 @ widths / span) if span else None)
    return figures


def stability_summary(points: Sequence[Point], task_steps: Sequence[int], known: int) -> dict[str, float | None]:
    """The means of those figures over the domains."""
    by_domain = stability(points, task_steps, known)
    return {name: to_json(mean_of_defined(np.array(values, float))) for name, values in by_domain.items()}


@dataclass(frozen=True)
class CropLabels:
    """The file, label, domain and square of each held-out sample, as parallel lists."""

    files: list[str]
    labels: list[int]
    domains: list[str]
    crops: list[list[int]]


def class_accuracy(labels: np.ndarray, is_right: np.ndarray, classes: int, weights: np.ndarray) -> np.ndarray:
    """Each class's accuracy, or NaN if it has no samples. A row of ``weights`` says how often each sample counts."""
    members = (labels[:, None] == np.arange(classes)).astype(np.float64)
    with np.errstate(invalid='ignore'):
        return 100 * (weights @ (members * is_right[:, None])) / (weights @ members)


def accuracy_scores(truth: CropLabels, predicted: Sequence[int], classes: Sequence[str]) -> dict[str, Any]:
    """The accuracies of some predicted labels, overall and by domain, and their confusion matrix."""
    labels = np.array(truth.labels)
    guesses = np.array(predicted)
    domains = np.array(truth.domains)

    def scores(among: np.ndarray) -> dict[str, Any]:
        per_class = class_accuracy(labels, guesses == labels, len(classes), among)
        return dict(
            mean_class_accuracy=to_json(mean_of_defined(per_class)),
            accuracy=100 * float((guesses == labels)[among].mean()),
            per_class=dict(zip(classes, map(to_json, per_class), strict=True)),
        )

    confusion = np.bincount(labels * len(classes) + guesses, minlength=len(classes) ** 2).reshape(len(classes), -1)
    return dict(
        scores(np.ones(len(labels), bool)),
        per_domain={name: scores(domains == name) for name in dict.fromkeys(truth.domains)},
        confusion=confusion.tolist(),
    )
