"""What the functions of ``mmclad.api`` give: the JSON that a command prints or writes, with its keys as attributes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

Cell = str | int | float | None  # of a table


class JsonObject(dict[str, Any]):
    """A JSON object whose keys are attributes too, as are those of the objects in it."""

    if not TYPE_CHECKING:  # so that a type checker knows only the keys that a subclass declares

        def __getattr__(self, key: str) -> Any:
            if key not in self:
                raise AttributeError(f'{type(self).__name__} has no "{key}"')
            return _with_attributes(self[key])


def _with_attributes(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_with_attributes, value))
    return JsonObject(value) if isinstance(value, dict) else value


class Results(JsonObject):
    """A run's ``results.json``, or the one row of it that ``test`` gives."""

    track: str
    metric: str
    split: str
    classes: list[str]
    rows: list[str]
    columns: list[str]
    known: int
    matrix: list[list[float | None]]
    summary: dict[str, float | None]
    scores: list[Any]
    run: dict[str, Any]


class Gate(JsonObject):
    """The gate's verdict, as in ``gate.json``."""

    passed: bool
    verdict: str
    new_domain: str
    replace_thresholds: bool
    lines: list[Any]
    dropped_classes: list[str]
    review: Any  # None without answers


class Diff(JsonObject):
    """What two models' disagreements show before anyone has answered, and the questions about them."""

    path: Path  # of the page
    frames: int
    boxes: dict[str, int]  # that the old and the new model keep
    per_class: dict[str, dict[str, int]]  # the boxes gained and lost
    flicker: Any  # of the old and the new model. None without video
    dropped_classes: list[str]
    questions: list[Any]


class Scores(JsonObject):
    """The scores of a file of predictions."""

    mAP50: float | None
    mAP: float | None
    challenge: float | None
    per_class: dict[str, dict[str, float | None]]


class Differences(JsonObject):
    """How far a run is from a baseline. Each figure has both values, their difference and its interval."""

    metric: str
    split: str
    resamples: int
    summary: dict[str, Any]
    per_class: dict[str, Any]
    images: dict[str, int]  # of each domain, where two versions are compared on those that they share
    scored: Results  # no key of the JSON: the results of the run on whose images the two are compared


class Selection(JsonObject):
    """The frames that ``select`` picked."""

    selected: list[str]  # the names of the images, best first
    novelty: Any
    frames: int  # in the footage
    boxes: dict[str, int]  # the pre-labels of each class


class Labelling(JsonObject):
    """The folder that ``label`` wrote."""

    path: Path
    teachers: list[str]
    frames: int  # that were looked at
    images: int  # that were kept
    per_class: dict[str, Any]


class Predictions(JsonObject):
    """What ``predict`` wrote."""

    path: Path
    images: int
    thresholds: dict[str, float]  # each class's least score in the file


class Export(JsonObject):
    """An export's ``export.json`` or ``model.json``."""

    classes: list[str]
    thresholds: dict[str, float | None]
    verdict: str
    forced: bool
    replace_thresholds: bool
    lineage: list[Any]
    # No keys of the JSON: the files that were written, and the whole verdict on an int8 graph.
    paths: list[Path]
    int8_gate: Gate | None = None


class Report(JsonObject):
    """What ``report`` or ``sweep`` wrote."""

    path: Path
    tables: list[str]  # as text, where several runs were compared
    failed: list[str]  # the runs of a sweep that did


class Inspection(JsonObject):
    """The images and boxes of each task."""

    classes: list[str]
    tasks: list[Any]
    lineage: list[Any]  # of a run
    counts: list[list[Cell]]  # no key of the JSON: a table with a row for each split, under its header
