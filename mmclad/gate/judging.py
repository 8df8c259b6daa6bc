"""Decides whether an update is safe to ship, from what it and its parent find on the check images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmclad.datasets.coverage import ENOUGH
from mmclad.errors import MmcladError, printable
from mmclad.evaluation.detections import Detections
from mmclad.files import read_json
from mmclad.gate.limits import FLAGS, Limits
from mmclad.gate.measuring import Evidence, Measurer
from mmclad.gate.verdict import ChosenThresholds, GateLine, Verdict
from mmclad.runs.folder import RunFolder
from mmclad.runs.stored_predictions import evaluation_spec, read_truth


class GateFailed(MmcladError):
    """An update lost more than its limits allow."""

    exit_status = 3


def stored_evidence(folder: RunFolder) -> Iterator[Evidence]:
    """What a finished update stored. Old footage is kept apart, since gains on the new could hide losses on it."""
    results = folder.read_results()
    for column, domain in enumerate(results['columns']):
        truth = read_truth(folder, column)
        now, parent = (Detections.read(folder.predictions_file(row, column), truth) for row in (1, 0))
        old = read_json(folder.learned_file(column))['images'] if column < results['known'] else 0
        if old:
            found = now, parent, Detections.read(folder.learned_file(column), truth)
            yield Evidence(domain, 'old', truth.frames[:old], *(boxes.only(boxes.images < old) for boxes in found))
        if new := truth.frames[old:]:
            yield Evidence(domain, 'new', new, _after(now, old), _after(parent, old))


def judge(
    evidence: Sequence[Evidence], results: Mapping[str, Any], limits: Limits, thresholds: ChosenThresholds | None = None
) -> Verdict:
    """Score the evidence as the update's ``results`` were scored, and set each change against its limit.

    With the parent's ``thresholds``, precision and recall at those are judged too.
    """
    spec = evaluation_spec(results)
    measurers = [Measurer(part, results['classes'], spec, limits) for part in evidence]
    at_thresholds = [measurer.threshold_lines(thresholds.classes) for measurer in measurers] if thresholds else []
    return Verdict(
        spec.metric,
        limits,
        [_judged(line) for measurer in measurers for line in measurer.whole_lines()],
        slice_lines=[_judged(line) for measurer in measurers for line in measurer.slice_lines()],
        threshold_lines=[_judged(line) for lines in at_thresholds for line in lines],
        thresholds=thresholds,
    )


def enforce(verdict: Verdict, folder: RunFolder) -> None:
    """Raise ``GateFailed`` unless the verdict is a pass."""
    if failed := verdict.failed_lines:
        subjects = ', '.join(line.subject for line in failed)
        flags = ' or '.join(dict.fromkeys(FLAGS[line.measure] for line in failed))
        raise GateFailed(
            printable(f'The gate failed: {subjects} fell by more than {flags}. The run is kept; see {folder.gate}.')
        )


def _after(found: Detections, skipped: int) -> Detections:
    return replace(found, images=found.images - skipped).only(found.images >= skipped)


def _judged(line: GateLine) -> GateLine:
    if line.max_drop is None:
        return line
    failed, floor = line.drop > line.max_drop, -line.max_drop
    is_surely_below = any(gap.high is not None and gap.high < floor for gap in line.gaps)
    is_surely_above = all(gap.low is not None and gap.low >= floor for gap in line.gaps)
    is_sure = line.boxes and line.images >= ENOUGH and (is_surely_below if failed else is_surely_above)
    return replace(line, failed=failed, too_small=not is_sure)
