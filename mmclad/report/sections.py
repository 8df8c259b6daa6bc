"""What the page shows of one run."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.pictures import COLOURS, thumbnail
from mmclad.errors import InputError
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.error_kinds import ERROR_KINDS, lost_precision
from mmclad.evaluation.matching import ClassMatches
from mmclad.evaluation.operating_points import Calibration, OperatingPoints
from mmclad.evaluation.precision import class_precision, iou_thresholds
from mmclad.evaluation.slices import SIZE, AttributeIndex, Slice, SliceMatcher
from mmclad.evaluation.summary import first_rows, learned_at, mean_of_defined, run_steps, stability, to_json
from mmclad.gate.clearance import lineage
from mmclad.gate.sentences import headline, verdict_notes
from mmclad.gate.verdict import Verdict, read_verdict
from mmclad.report.history import History
from mmclad.report.tables import caption, entered_challenge, rules_text, shown_figures, taught_notes, taught_table
from mmclad.report.verdicts import verdict_tables
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore, Record
from mmclad.runs.results import read_gallery, read_points, read_taught
from mmclad.runs.run import FinishedRun

WIDTH = 520
HEIGHT = 250
_LEFT = 44
_RIGHT = 34
_TOP = 12
_BOTTOM = 28
_MOST_TICKS = 8
Points = Sequence[tuple[float, float]]

# An attribute with more values is a timestamp or an id, and is left to `mmclad test --by`.
_MOST_VALUES = 12
_MOST_KEYS = 6
_MOST_CURVES = 8
_RECALLS = np.linspace(0, 1, 51)
_THUMBNAILS = 6
_SIDE = 128


@dataclass(frozen=True)
class Curve:
    """One line of a chart, in pixels."""

    name: str
    colour: str
    before: list[tuple[float, float]]  # its points up to the row that learns it
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """The lines and the axes of a chart, in pixels."""

    lines: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, int]]
    width: int = WIDTH
    height: int = HEIGHT
    left: int = _LEFT
    right: int = WIDTH - _RIGHT
    has_dividers: bool = False  # a line up from each tick


def line_chart(
    series: Mapping[str, Sequence[float | None]],
    ticks: Sequence[str],
    starts: Sequence[int] = (),
    positions: Sequence[float] = (),
) -> Chart:
    """Lay out a line for each series.

    A series may be shorter than ``ticks``, and then ends with them. ``starts`` has the tick at which each is learned.
    """
    values = [value for scores in series.values() for value in scores if value is not None] or [0]
    step = next(step for step in (1, 2, 5, 10, 20, 25) if max(values) - min(values) <= 5 * step)
    low = step * math.floor(min(values) / step)
    high = max(step * math.ceil(max(values) / step), low + step)
    positions = positions or range(len(ticks))

    def x(tick: int) -> float:
        return x_position(positions[tick], positions)

    def y(value: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * (high - value) / (high - low), 1)

    lines = []
    for number, (name, scores) in enumerate(series.items()):
        start = starts[number] if len(starts) else 0
        points = {
            at: (x(at), y(value)) for at, value in enumerate(scores, len(ticks) - len(scores)) if value is not None
        }
        before, after = ([point for at, point in points.items() if sign * (at - start) >= 0] for sign in (-1, 1))
        lines.append(Curve(name, COLOURS[number % len(COLOURS)], before, after))
    x_ticks = [(x(at), name) for at, name in enumerate(ticks)][:: math.ceil(len(ticks) / _MOST_TICKS)]
    return Chart(lines, x_ticks, [(y(value), value) for value in range(low, high + 1, step)])


def x_position(value: float, positions: Sequence[float]) -> float:
    """Where a value lies on an axis that goes from the first position to the last."""
    span = positions[-1] - positions[0]
    return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * ((value - positions[0]) / span if span else 0.5), 1)


def percent_chart(series: Mapping[str, tuple[Points, Points]]) -> Chart:
    """Lay out the points of each series before and after, on two axes from 0 to 100%. The points are fractions."""

    def placed(points: Points) -> list[tuple[float, float]]:
        width = WIDTH - _LEFT - _RIGHT
        height = HEIGHT - _TOP - _BOTTOM
        return [(round(_LEFT + width * x, 1), round(_TOP + height * (1 - y), 1)) for x, y in points]

    lines = [
        Curve(name, COLOURS[number % len(COLOURS)], placed(before), placed(after))
        for number, (name, (before, after)) in enumerate(series.items())
    ]
    ticks = {percent: placed([(percent / 100, percent / 100)])[0] for percent in range(0, 101, 20)}
    return Chart(lines, [(x, str(at)) for at, (x, _) in ticks.items()], [(y, at) for at, (_, y) in ticks.items()])


def shade(value: float | None, low: float, high: float, hue: int = 205) -> str:
    """CSS for a cell, darker the nearer it is to ``high``."""
    if value is None:
        return ''
    share = min(max((value - low) / (high - low), 0), 1) if high > low else 0.5
    return f'background: hsl({hue} 65% {97 - 62 * share:.0f}%); color: {"#fff" if share > 0.75 else "#111"}'


def continuous_section(folder: RunFolder, results: Mapping[str, Any]) -> dict[str, Any] | None:
    """A curve and a table row for each domain. None for a run that was scored between its tasks alone."""
    if 'lowest' not in results['summary'] or not (points := read_points(folder)):
        return None
    domains = results['columns']
    task_steps = results['run']['steps']
    known = results['known']
    steps = run_steps(points, task_steps)
    starts = learned_at(points, known)
    series = {name: [point.scores[column] for point in points] for column, name in enumerate(domains)}
    ends = [step for step, point in zip(steps, points, strict=True) if point.is_end]
    ticks = [(x_position(step, steps), str(step)) for step in ends]
    chart = line_chart(series, list(map(str, steps)), starts, steps)
    figures = stability(points, task_steps, known)
    rows = [
        [name, series[name][start], lowest, area, series[name][-1]]
        for name, start, lowest, area in zip(domains, starts, figures['lowest'], figures['area'], strict=True)
    ]
    return dict(chart=replace(chart, x_ticks=ticks, has_dividers=True), rows=rows)


@dataclass(frozen=True)
class Change:
    """A figure before and after. A run of one row has no before."""

    before: float | None
    after: float | None
    boxes: int | None = None  # that it rests on

    @classmethod
    def of(cls, figures: Sequence[float | None], boxes: int | None = None) -> 'Change':
        """The change from the first of one or two figures to the last."""
        return cls(figures[0] if len(figures) > 1 else None, figures[-1], boxes)


@dataclass(frozen=True)
class _Look:
    """What one model's predictions on a domain come to. It is small, so that the predictions need not be kept."""

    slices: list[np.ndarray]  # for each slice, the mean AP and then each class's
    boxes: list[np.ndarray]  # shaped alike
    errors: dict[str, float]
    curves: list[Points]
    calibration: Calibration

    @classmethod
    def of(cls, matcher: SliceMatcher, parts: Sequence[Slice], spec: EvaluationSpec) -> '_Look':
        slices = []
        boxes = []
        whole = matcher.match(Slice())
        for matches in map(matcher.match, parts):
            by_class = class_precision(matches, spec.interpolation).mean(axis=0)
            counts = [found.objects.sum() for found in matches]
            slices.append(np.r_[mean_of_defined(by_class), by_class])
            boxes.append(np.r_[sum(counts), counts])
        errors = lost_precision(matcher.matcher, len(whole), spec.interpolation)
        # As in the mean AP, a class without objects does not count: it may be unlabelled in this domain.
        calibration = Calibration.of([found for found in whole if found.objects.any()])
        return cls(slices, boxes, errors, list(map(_precision_by_recall, whole)), calibration)


def domain_sections(run: FinishedRun) -> list[dict[str, Any]]:
    """The values that the template ``domain.html`` shows, for each domain whose predictions the folder has."""
    results = run.results
    last = run.last_row
    sections = []
    for column, learned_in in enumerate(first_rows(len(results['columns']), results['known']).tolist()):
        # Before is when the domain was learned, or for the newest domain the row before that.
        rows = [min(learned_in, last - 1), last] if last else [last]
        is_labelled = results['matrix'][last][column] is not None
        if is_labelled and all(run.folder.predictions_file(row, column).is_file() for row in rows):
            truth = run.truth(column)
            found = [run.predicted(row, column, truth) for row in rows]
            models = [results.rows[row] for row in rows]
            sections.append(close_look(results.columns[column], models, found, run.classes, run.evaluation))
    return sections


def close_look(
    domain: str, models: Sequence[str], found: Sequence[Predicted], classes: Sequence[str], spec: EvaluationSpec
) -> dict[str, Any]:
    """The values that ``domain.html`` shows, from what one model has ``found``, or an earlier and a later one."""
    index = AttributeIndex(found[0].frames)
    thresholds = iou_thresholds(spec.metric, classes, spec)
    keys = [key for key in index.keys if 1 < len(index.values(key)) <= _MOST_VALUES][:_MOST_KEYS]
    parts = [Slice(), *(part for key in (SIZE, *keys) for part in index.slices([key]))]
    looks = [
        _Look.of(SliceMatcher(predicted, index, thresholds, spec.interpolation), parts, spec) for predicted in found
    ]
    before = looks[0] if len(looks) > 1 else None
    after = looks[-1]
    boxes = after.boxes[0][1:]
    labels = np.flatnonzero(boxes).tolist()
    drawn = sorted(sorted(labels, key=lambda label: -boxes[label])[:_MOST_CURVES])

    def slice_row(at: int) -> list[Change]:
        return [
            Change.of([to_json(look.slices[at][cell]) for look in looks], int(after.boxes[at][cell]))
            for cell in (0, *(label + 1 for label in labels))
        ]

    curves = {classes[label]: (before.curves[label] if before else [], after.curves[label]) for label in drawn}
    reliability = [list(zip(look.calibration.scores, look.calibration.precision, strict=True)) for look in looks]
    return dict(
        name=domain,
        metric=spec.metric,
        before=models[0] if before else None,
        after=models[-1],
        classes=[classes[label] for label in labels],
        slices=[(*(part.conditions or [('', 'all')])[0], slice_row(at)) for at, part in enumerate(parts)],
        errors={kind: Change.of([look.errors[kind] for look in looks]) for kind in ERROR_KINDS},
        curves=percent_chart(curves),
        calibration=percent_chart({'all classes': (reliability[0] if before else [], reliability[-1])}),
        calibration_error=Change.of([look.calibration.expected_error for look in looks]),
    )


def _precision_by_recall(matches: ClassMatches) -> Points:
    """The best precision at each recall or beyond, as far as the class is recalled at all."""
    points = OperatingPoints.of(matches)
    if not points.recall.any():
        return []
    envelope = np.maximum.accumulate(points.precision[::-1])[::-1]
    recalls = np.r_[_RECALLS[points.recall[-1] > _RECALLS], points.recall[-1]]
    return list(zip(recalls.tolist(), envelope[points.recall.searchsorted(recalls)].tolist(), strict=True))


@dataclass(frozen=True)
class Grid:
    """A table of numbers, to be shown as a heat map."""

    corner: str
    rows: list[str]
    columns: list[str]
    cells: list[list[Any]]

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        values = [value for row in self.cells for value in row if value is not None] or [0]
        return min(values), max(values)


def sections(run: FinishedRun, has_domains: bool) -> dict[str, Any]:
    """The values that the template ``run.html`` shows, with or without a close look at each domain."""
    results = run.results
    folder = run.folder
    rows = results['rows']
    columns = results['columns']
    matrix = results['matrix']
    starts = first_rows(len(columns), results.get('known', len(columns))).tolist()
    store = run.memory
    shown = dict(
        results=results,
        caption=caption(results),
        summary=shown_figures(results, results.summary),
        rules=rules_text(results) if entered_challenge(results) else None,
        matrix=Grid('after', rows, columns, matrix),
        extra=Grid('', list(extra), columns, list(extra.values())) if (extra := results.get('extra_rows')) else None,
        starts=starts,
        curves=line_chart(dict(zip(columns, zip(*matrix, strict=True), strict=True)), rows, starts),
        continuous=continuous_section(folder, results),
        memory=[_remembered(store, *task) for task in store.tasks().items()],
        domains=domain_sections(run) if has_domains and run.is_detection else [],
        gallery=read_gallery(folder),
        gate=gate_section(verdict, [headline(verdict, rows[-1])]) if (verdict := read_verdict(run)) else None,
        taught=[
            dict(summary, row=name, table=taught_table(summary), notes=taught_notes(summary))
            for row, name in enumerate(rows)
            for summary in read_taught(folder, row)
        ],
        is_update=run.is_update,
        history=History.of(lineage(run)) if run.is_update else None,
    )
    return shown | (dict(forgetting=_forgetting(results, starts)) if run.is_detection else _stream_sections(results))


def gate_section(verdict: Verdict, headlines: Sequence[str]) -> dict[str, Any]:
    """The values that the macro ``gate`` shows."""
    return dict(verdict=verdict, headlines=headlines, notes=verdict_notes(verdict), tables=verdict_tables(verdict))


def _forgetting(results: dict[str, Any], starts: list[int]) -> Grid | None:
    """Each class's best score on a domain since that was learned, less its final one."""
    classes = results['classes']
    metric = results['metric']
    by_class = [[[cell['per_class'][name][metric] for name in classes] for cell in row] for row in results['scores']]
    scores = np.array(by_class, float)
    old = [column for column, start in enumerate(starts) if start < len(scores) - 1]
    falls = [scores[starts[column] : -1, column].max(axis=0) - scores[-1, column] for column in old]
    names = [results['columns'][column] for column in old]
    return Grid('domain', names, classes, [list(map(to_json, row)) for row in falls]) if old else None


def _stream_sections(results: dict[str, Any]) -> dict[str, Any]:
    classes = results['classes']
    scores = results['scores']
    matrix = np.array(results['matrix'], float)
    domains = list(scores[-1]['per_domain'])
    by_domain = [[row['per_domain'][name]['mean_class_accuracy'] for name in domains] for row in scores]
    falls = [list(map(to_json, matrix[:-1].max(axis=0) - matrix[-1]))] if len(matrix) > 1 else None
    return dict(
        forgetting=Grid('', ['all domains'], classes, falls) if falls else None,
        by_domain=Grid('after', results['rows'], domains, by_domain),
        confusion=Grid('true, called', classes, classes, scores[-1]['confusion']),
        anytime=_anytime(results['curve']) if len(results['curve']) > len(scores) else None,
    )


def _anytime(curve: list[dict[str, Any]]) -> Chart:
    batches = [point['batch'] for point in curve]
    series = {name.replace('_', ' '): [point[name] for point in curve] for name in ('mean_class_accuracy', 'accuracy')}
    return line_chart(series, list(map(str, batches)), positions=batches)


def _remembered(store: FrameStore, task: str, records: list[Record]) -> dict[str, Any]:
    boxes = Counter(
        name for record in records for name, crowd in zip(record['classes'], record['crowd'], strict=True) if not crowd
    )
    try:
        pictures = [thumbnail(store.frame(record).path, _SIDE) for record in records[:_THUMBNAILS]]
    except InputError:  # a run may be passed on without its images
        pictures = []
    return dict(task=task, images=len(records), boxes=boxes, pictures=pictures)
