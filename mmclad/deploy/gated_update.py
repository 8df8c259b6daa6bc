"""Runs an update from end to end: the checks before training, the training, the gate and the report."""

import copy
import logging
from dataclasses import replace

from mmclad.config.experiment import Experiment
from mmclad.config.schema import Settings, normalize_name
from mmclad.datasets.attributes import lost_attributes
from mmclad.deploy.thresholds import choose_thresholds
from mmclad.errors import InputError
from mmclad.evaluation.operating_points import ThresholdRule
from mmclad.evaluation.pooling import Predicted
from mmclad.gate.judging import Evidence, judge, stored_evidence
from mmclad.gate.limits import Limits, check_measurable
from mmclad.gate.verdict import Verdict, read_verdict, write_verdict
from mmclad.report.page import write_report
from mmclad.runs.check_sets import read_check_sets
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def run_update(
    experiment: Experiment, limits: Limits, rule: ThresholdRule, launcher: str | None, resume: bool
) -> Verdict | None:
    """Train an update unless it is finished, and judge it. The first rank returns the verdict."""
    settings = experiment.settings
    parent, updated = RunFolder(str(settings.parent)), RunFolder(settings.work_dir)
    old_classes, was_finished = parent.read_results()['classes'], resume and updated.is_finished
    if was_finished:
        if updated.read_record().parent != parent.read_record().id:
            raise InputError(f'Cannot resume {updated.path}, which was started from another run than this.')
        experiment = _with_stored_check_data(experiment, updated)
    else:
        checks = read_check_sets(parent, settings, adds_images=True, is_quiet=True)  # the plan will warn
        check_measurable(limits, {check.name: check.frames for check in checks}, old_classes)
        warn_unless_passed(parent)
    from mmclad import jobs  # only now, so that a mistake shows before torch has loaded

    if not (results := jobs.train(experiment, launcher, resume, writes_report=False)):
        return None
    evidence = list(stored_evidence(updated))
    fresh = _rechecked(evidence, parent, settings) if was_finished and settings.check.data else {}
    evidence = [fresh.get(part.domain, part) if part.footage == 'old' else part for part in evidence]
    by_parent = {part.domain: Predicted(part.frames, part.parent) for part in evidence if part.footage == 'old'}
    check_measurable(limits, {domain: part.frames for domain, part in by_parent.items()}, old_classes)
    verdict = judge(evidence, results, limits, choose_thresholds(parent, rule, by_parent))
    verdict = replace(verdict, rechecked_on=settings.check.data if fresh else {})
    write_verdict(updated, verdict)
    write_report([updated], updated.report)
    return verdict


def warn_unless_passed(folder: RunFolder) -> None:
    """Warn before an update is built on or shipped, if its gate failed or never ran."""
    if not folder.read_record().parent:
        return
    if not (verdict := read_verdict(folder)):
        logger.warning('The gate never judged the update %s. Repeat its command with --resume.', folder.path)
    elif not verdict.passed:
        logger.warning('The update %s failed its gate; see %s.', folder.path, folder.gate)


def _with_stored_check_data(experiment: Experiment, updated: RunFolder) -> Experiment:
    """Once training is over, other check data is no change of the config."""
    config = copy.deepcopy(experiment.config)
    config.check.data = updated.read_experiment().settings.check.data
    return replace(experiment, config=config)


def _rechecked(stored: list[Evidence], parent: RunFolder, settings: Settings) -> dict[str, Evidence]:
    """New evidence for each domain whose supplied check images are not those that the update was scored on."""
    from mmclad.deploy.recheck import fresh_evidence

    supplied = set(map(normalize_name, settings.check.data))
    scored = {part.domain: part.frames for part in stored if part.footage == 'old'}
    changed = [
        check
        for check in read_check_sets(parent, settings, adds_images=True, only=supplied)
        if not check.has_labels_of(scored[check.name])
        or (lost_attributes(scored[check.name]) and not lost_attributes(check.frames))
    ]
    return fresh_evidence(changed, parent, settings) if changed else {}
