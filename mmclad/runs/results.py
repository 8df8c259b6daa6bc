"""What a run stores of its scores: the matrix, the predictions behind it, and the objects that it lost."""

import platform
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from mmclad.config.schema import EvaluationSpec, ScenarioSpec, normalize_name
from mmclad.datasets.formats.coco import coco_table, to_coco
from mmclad.datasets.formats.records import read_outline
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.pictures import close_up
from mmclad.datasets.scenario import Split
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.error_kinds import lost_objects
from mmclad.evaluation.summary import Point, class_summary, first_rows, summary_of
from mmclad.files import check_format, portable_path, read_json, without_collection, write_json
from mmclad.runs import migrate
from mmclad.runs.folder import RESULTS_FORMAT, RunFolder

_PACKAGES = ('mmclad', 'torch', 'torchvision', 'mmengine', 'mmcv', 'mmdet', 'numpy')
CONTINUOUS_FORMAT = 1
TAUGHT_FORMAT = 1
TRUTH_FORMAT = 2
GALLERY_FORMAT = 1
_SHOWN = 24
_SIDE = 128


def matrix_results(track: str, scenario: ScenarioSpec, rows: Sequence[str], **figures: Any) -> dict[str, Any]:
    """The head of the results, then a track's matrix and how it was scored."""
    head = dict(format=RESULTS_FORMAT, track=track, origin=scenario.origin, classes=scenario.classes, rows=list(rows))
    return head | figures


def detection_results(
    scenario: ScenarioSpec,
    spec: EvaluationSpec,
    rows: Sequence[str],
    columns: Sequence[str],
    known: int,
    scores: Sequence[Sequence[dict[str, Any]]],
) -> dict[str, Any]:
    """The matrix of a detector's scores. The first row has learned ``known`` of the columns."""
    matrix = [[cell[spec.metric] for cell in row] for row in scores]
    final = np.array([[figures[spec.metric] for figures in cell['per_class'].values()] for cell in scores[-1]], float)
    summary = summary_of(matrix, known) | class_summary(final)
    figures = dict(columns=list(columns), known=known, matrix=matrix, summary=summary, scores=scores)
    return matrix_results('detection', scenario, rows, **spec.model_dump(), **figures)


def rules_verdict(broken: Sequence[str], pretraining: str | None, allowed: Collection[str]) -> dict[str, Any]:
    """Whether a run kept the challenge's rules. That is None if it does not say what its weights were trained on."""
    broken = list(broken)
    if pretraining and normalize_name(pretraining) not in allowed:
        broken.append(f'it was pretrained on {pretraining}')
    return dict(kept=False if broken else (True if pretraining else None), broken=broken, pretraining=pretraining)


def versions() -> dict[str, str]:
    """Of Python and the packages that shape a result."""
    return dict(python=platform.python_version()) | {name: str(import_module(name).__version__) for name in _PACKAGES}


def write_points(folder: RunFolder, points: Sequence[Point]) -> None:
    """Store all the points so far."""
    write_json(folder.continuous, dict(format=CONTINUOUS_FORMAT, points=list(map(asdict, points))))


def read_points(folder: RunFolder) -> list[Point]:
    """The stored points in their order, or none."""
    if not folder.continuous.is_file():
        return []
    content = read_json(folder.continuous)
    check_format(content, CONTINUOUS_FORMAT, folder.continuous)
    return [Point(**point) for point in content['points']]


def read_stored_scores(source: str, spec: EvaluationSpec, prefix: str) -> dict[str, float]:
    """Each domain's score in a run's final row, or among the metrics that MMEngine wrote after a test."""
    path = portable_path(source)
    if path.is_dir() or path.name == RunFolder('').results.name:
        results = RunFolder(path if path.is_dir() else path.parent).read_results()
        for key, wanted in dict(track='detection', split=spec.split, interpolation=spec.interpolation).items():
            if results.get(key) != wanted:
                raise InputError(
                    f'The scores in {path} do not compare: their {key} is {results.get(key)}, not {wanted}.'
                )
        return {name: cell[spec.metric] for name, cell in zip(results['columns'], results['scores'][-1], strict=True)}
    content = read_json(path)
    start = f'{prefix}/'
    end = f'/{spec.metric}'
    keys = [key for key in content if key.startswith(start) and key.endswith(end)] if isinstance(content, dict) else []
    if not keys:
        raise InputError(f'{path} has no score such as "{start}<domain>{end}". Give the JSON file that a test wrote.')
    return {key.removeprefix(start).removesuffix(end): content[key] for key in keys}


def write_truth(folder: RunFolder, column: int, truth: FrameTable) -> None:
    """Store the labels of a domain's scored images, as a COCO file."""
    content = to_coco(truth.frames, truth.classes, truth.category_ids)
    write_json(folder.truth_file(column), dict(format=TRUTH_FORMAT, **content))


@without_collection()
def read_truth(folder: RunFolder, column: int) -> FrameTable:
    """The labels that a domain was scored against."""
    path = folder.truth_file(column)
    content = migrate.truth(read_json(path))
    check_format(content, TRUTH_FORMAT, path)
    return coco_table(content, path, lambda names: list(map(portable_path, names)))


def write_gallery(folder: RunFolder, splits: Sequence[Split], results: Mapping[str, Any]) -> None:
    """Store close-ups of the objects that fell furthest, taking from each domain in turn.

    They are cut now, since the run may not have its images when a report is made.
    """
    rows = results['rows']
    classes = results['classes']
    by_domain = []
    for column, (split, first) in enumerate(zip(splits, first_rows(len(splits), results['known']), strict=True)):
        if first < len(rows) - 1:
            table = split.as_table(classes)
            found = [Detections.read(folder.predictions_file(row, column), table) for row in range(first, len(rows))]
            by_domain.append([(split.task, rows[first + lost.row], lost) for lost in lost_objects(split.frames, found)])
    in_turn = filter(None, chain(*zip_longest(*by_domain)))
    objects = []
    for domain, after, (_, frame, box, then, now) in islice(in_turn, _SHOWN):
        with suppress(InputError):  # a picture that cannot be cut must not keep a run from finishing
            facts = dict(domain=domain, name=classes[frame.labels[box]], file=frame.path.name, after=after)
            picture = close_up(frame.path, frame.boxes[box].tolist(), _SIDE)
            objects.append(dict(facts, then=then, now=now, picture=picture))
    write_json(folder.gallery, dict(format=GALLERY_FORMAT, lost=sum(map(len, by_domain)), objects=objects))


def read_gallery(folder: RunFolder) -> dict[str, Any] | None:
    """What ``write_gallery`` stored, or None for a run that keeps no images."""
    if not folder.gallery.is_file():
        return None
    content = read_json(folder.gallery)
    check_format(content, GALLERY_FORMAT, folder.gallery)
    return content


def write_taught(
    folder: RunFolder, row: int, frames: Sequence[Frame], classes: Sequence[str], summaries: Sequence[Mapping[str, Any]]
) -> None:
    """Store the teachers' labels that a row trained on, with what ``label`` said of each folder of them."""
    content = to_coco(frames, classes, range(1, len(classes) + 1))
    write_json(folder.taught_file(row), dict(format=TAUGHT_FORMAT, summaries=summaries, **content))


def read_taught(folder: RunFolder, row: int) -> list[dict[str, Any]]:
    """Those summaries. A row that no teacher taught has none."""
    if not (path := folder.taught_file(row)).is_file():
        return []
    content = read_outline(path)
    check_format(content, TAUGHT_FORMAT, path)
    return content['summaries']
