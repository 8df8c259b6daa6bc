"""What the page shows of one run."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmclad.datasets.pictures import thumbnail
from mmclad.errors import InputError
from mmclad.evaluation.summary import first_rows, to_json
from mmclad.gate.verdict import Verdict, read_verdict
from mmclad.gate.wording import headline, verdict_notes
from mmclad.report.charts import Chart, line_chart
from mmclad.report.continuous import continuous_section
from mmclad.report.domains import domain_sections
from mmclad.report.kinds import RunKind
from mmclad.report.runs import FinishedRun
from mmclad.report.tables import caption, rules_text
from mmclad.report.verdicts import verdict_tables
from mmclad.runs.frame_store import FrameStore, Record
from mmclad.runs.gallery import read_gallery

_THUMBNAILS, _SIDE = 6, 128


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
    results, folder, kind = run.results, run.folder, RunKind.of(run.results)
    rows, columns, matrix = results['rows'], results['columns'], results['matrix']
    starts = first_rows(len(columns), results.get('known', len(columns))).tolist()
    store = FrameStore(folder.memory, results['classes'])
    shown = dict(
        results=results,
        caption=caption(results),
        rules=rules_text(results) if kind.has_rules else None,
        matrix=Grid('after', rows, columns, matrix),
        extra=Grid('', list(extra), columns, list(extra.values())) if (extra := results.get('extra_rows')) else None,
        starts=starts,
        curves=line_chart(dict(zip(columns, zip(*matrix, strict=True), strict=True)), rows, starts),
        continuous=continuous_section(folder, results),
        memory=[_remembered(store, *task) for task in store.tasks().items()],
        domains=domain_sections(folder, results) if has_domains and run.is_detection else [],
        gallery=read_gallery(folder),
        gate=_gate(read_verdict(folder), rows[-1]) if kind.has_gate else None,
    )
    return shown | (dict(forgetting=_forgetting(results, starts)) if run.is_detection else _stream_sections(results))


def _gate(verdict: Verdict | None, name: str) -> dict[str, Any]:
    if not verdict:
        return dict(verdict=None)
    notes = verdict_notes(verdict)
    return dict(verdict=verdict, headline=headline(verdict, name), notes=notes, tables=verdict_tables(verdict))


def _forgetting(results: dict[str, Any], starts: list[int]) -> Grid | None:
    """Each class's best score on a domain since that was learned, less its final one."""
    classes, metric = results['classes'], results['metric']
    by_class = [[[cell['per_class'][name][metric] for name in classes] for cell in row] for row in results['scores']]
    scores = np.array(by_class, float)
    old = [column for column, start in enumerate(starts) if start < len(scores) - 1]
    falls = [scores[starts[column] : -1, column].max(axis=0) - scores[-1, column] for column in old]
    names = [results['columns'][column] for column in old]
    return Grid('domain', names, classes, [list(map(to_json, row)) for row in falls]) if old else None


def _stream_sections(results: dict[str, Any]) -> dict[str, Any]:
    classes, scores, matrix = results['classes'], results['scores'], np.array(results['matrix'], float)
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
