"""Runs an update from end to end: the checks before training, the training, the gate and the report."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from mmengine.config import ConfigDict

from mmclad.config.experiment import Experiment, experiment_of
from mmclad.config.schema import GateSpec, Settings, SplitSpec, normalize_name
from mmclad.deploy.further_evidence import LateJudge, LateLabels, Model, memory_evidence, model_labelled
from mmclad.deploy.thresholds import choose_thresholds
from mmclad.errors import InputError
from mmclad.evaluation.operating_points import BEST_F1, ThresholdRule
from mmclad.evaluation.pooling import Predicted
from mmclad.gate.clearance import clear
from mmclad.gate.evidence import OLD, stored_evidence
from mmclad.gate.judging import judge, unchecked_labels
from mmclad.gate.limits import Limits, check_measurable, parse_limits
from mmclad.gate.verdict import Verdict, read_verdict, write_verdict
from mmclad.report.page import write_report
from mmclad.runs.check_sets import domains_of, read_check_sets
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GateFlags:
    """The values of the flags that say how an update is judged. What they leave out is inherited."""

    max_drop: Sequence[str] = ()
    max_precision_drop: Sequence[str] = ()
    max_recall_drop: Sequence[str] = ()
    thresholds: str | None = None
    force: bool = False


def run_update(experiment: Experiment, flags: GateFlags, launcher: str | None, resume: bool) -> Verdict | None:
    """Train an update unless it is finished, and judge it. The first rank returns the verdict."""
    given = experiment.settings
    parent = Model(RunFolder(str(given.parent)))
    update = Model(RunFolder(given.work_dir))
    has_begun = resume and update.folder.has_progress
    was_finished = has_begun and update.folder.is_finished
    if has_begun and update.folder.read_record().parent != parent.folder.read_record().id:
        raise InputError(f'Cannot resume {update.folder.path}, which was started from another run than this.')
    begun = update.folder.read_experiment(builds=False) if has_begun else None
    gate = _gate_spec(given, flags, parent.folder, update.folder if has_begun else None)
    limits = Limits.from_json(gate.limits)
    if begun:
        experiment = _as_begun(experiment, begun, was_finished)
    if not was_finished:
        checks = read_check_sets(parent.folder, experiment.settings, adds_images=True, is_quiet=True)
        old_footage = {check.name: check.frames for check in checks if check.is_labelled}
        check_measurable(limits, old_footage, parent.folder.read_results()['classes'])
    if not begun:
        gate.model_labelled = model_labelled(parent, given)
    experiment = _changed(experiment, lambda config: config.update(gate=ConfigDict(gate.model_dump())))
    from mmclad import jobs  # only now, so that a mistake shows before torch has loaded

    if not jobs.train(experiment, launcher, resume, writes_report=False):
        return None
    with update.folder.claim(resume=True):
        late = _late_labels(update, parent, given, experiment.settings, was_finished) if begun else []
        verdict = _judged(update, parent, late, experiment.settings, limits, ThresholdRule.parse(gate.thresholds))
        write_verdict(update.folder, verdict)
        write_report([update.folder], update.folder.report)
    return verdict


def _gate_spec(settings: Settings, flags: GateFlags, parent: RunFolder, begun: RunFolder | None) -> GateSpec:
    """The flags, over the limits that the update has had so far, or else its parent."""
    stored = begun.read_experiment(builds=False).settings.gate if begun else None
    if stored is None:
        # One that was begun before format 3 is on its way, whatever its parent's verdict.
        clearance = clear(parent, flags.force or begun is not None)
        if clearance.forced:
            logger.info('%s', clearance.summary)
        stored = GateSpec(
            limits=asdict(Limits()), thresholds=BEST_F1, forced=clearance.forced, ancestors=clearance.lineage
        )
        stored = _with_verdict(_with_limits_of(stored, parent), parent)
    inherited = _with_verdict(stored, begun) if begun else stored
    earlier = Limits.from_json(inherited.limits)
    classes = settings.scenario.classes
    limits = parse_limits(flags.max_drop, classes, flags.max_precision_drop, flags.max_recall_drop, earlier)
    if limits != parse_limits(flags.max_drop, classes, flags.max_precision_drop, flags.max_recall_drop):
        logger.info('With those that were set before, the limits are: %s', limits.as_flags())
    rule = ThresholdRule.parse(flags.thresholds or inherited.thresholds)
    return inherited.model_copy(update=dict(limits=asdict(limits), thresholds=str(rule)))


def _with_limits_of(gate: GateSpec, folder: RunFolder) -> GateSpec:
    """Those that a run was started with, which are all that it has if it was never judged."""
    if started := folder.read_experiment(builds=False).settings.gate:
        return gate.model_copy(update=dict(limits=started.limits, thresholds=started.thresholds))
    return gate


def _with_verdict(gate: GateSpec, folder: RunFolder) -> GateSpec:
    """The limits and the rule of a run's latest verdict, if it has one."""
    if not (verdict := read_verdict(folder)):
        return gate
    rule = verdict.thresholds.rule if verdict.thresholds else gate.thresholds
    return gate.model_copy(update=dict(limits=asdict(verdict.limits), thresholds=rule))


def _as_begun(experiment: Experiment, begun: Experiment, is_finished: bool) -> Experiment:
    """Labels that come later are no change of the config. The training goes on, or stays, as it began."""

    def restore(config: ConfigDict) -> None:
        task = config.scenario.tasks[0]
        task.pop('val', None)
        task.update({key: value for key, value in begun.config.scenario.tasks[0].items() if key == 'val'})
        if is_finished:
            config.check.data = begun.settings.check.data
        else:
            config.check.data = {
                name: path for name, path in config.check.data.items() if not _is_new(name, begun.settings)
            }

    return _changed(experiment, restore)


def _changed(experiment: Experiment, change: Callable[[ConfigDict], None]) -> Experiment:
    config = copy.deepcopy(experiment.config)
    change(config)
    return experiment_of(config, RunFolder(experiment.settings.work_dir).config)


def _is_new(name: str, settings: Settings) -> bool:
    """Whether a name is that of the update's own domain, which its parent lacks."""
    known = map(normalize_name, domains_of(RunFolder(str(settings.parent))))
    return normalize_name(name) == normalize_name(settings.scenario.tasks[0].name) and normalize_name(name) not in known


def _late_labels(
    update: Model, parent: Model, given: Settings, begun: Settings, was_finished: bool
) -> list[LateLabels]:
    """The labels that this command names, and the training did not have."""
    supplied = given.check.data
    of_new = [SplitSpec(ann_file=path) for name, path in supplied.items() if _is_new(name, given)]
    if (val := given.scenario.tasks[0].val) and val != begun.scenario.tasks[0].val:
        of_new.append(val)
    of_old = {name: path for name, path in supplied.items() if was_finished and not _is_new(name, given)}
    settings = begun.model_copy(update=dict(check=begun.check.model_copy(update=dict(data=of_old))))
    judge = LateJudge(update, parent, settings, stored_evidence(update.folder))
    return [*judge.of_old_domains(), *map(judge.of_new_domain, of_new[-1:])]


def _judged(
    update: Model, parent: Model, late: Sequence[LateLabels], settings: Settings, limits: Limits, rule: ThresholdRule
) -> Verdict:
    results = update.folder.read_results()
    old_classes = parent.folder.read_results()['classes']
    evidence = stored_evidence(update.folder, [labels.evidence for labels in late])
    old = [part for part in evidence if part.footage == OLD and part.is_labelled]
    check_measurable(limits, {part.domain: part.frames for part in old}, old_classes)
    for labels in late:
        labels.store(update.folder, settings)
    unchecked = [label for label in unchecked_labels(evidence, len(results['classes'])) if label < len(old_classes)]
    evidence += memory_evidence(update, parent, unchecked, results['classes'])
    thresholds = choose_thresholds(
        parent.folder, rule, {part.domain: Predicted(part.frames, part.parent) for part in old}
    )
    verdict = judge(evidence, results, limits, thresholds, choose_thresholds(update.folder, rule))
    return verdict.after(read_verdict(update.folder))
