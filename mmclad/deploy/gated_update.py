"""Runs an update from end to end: the checks before training, the training, the gate and the report."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from mmengine.config import ConfigDict

from mmclad.config.experiment import Experiment, experiment_of
from mmclad.config.schema import GateSpec, Settings, SplitSpec, normalize_name
from mmclad.deploy.further_evidence import LateJudge, LateLabels, Model, memory_evidence, model_labelled
from mmclad.deploy.thresholds import choose_thresholds
from mmclad.errors import InputError
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.operating_points import BEST_F1, ThresholdRule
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


@dataclass(frozen=True)
class _LateFlags:
    """The labels that a resumed command names, and the update did not begin with."""

    val: SplitSpec | None  # of its own domain
    check_data: dict[str, str]  # of old domains
    for_training: dict[str, str]  # the check data that is not late

    @classmethod
    def of(cls, given: Settings, begun: Settings, is_finished: bool) -> '_LateFlags':
        (task,) = given.scenario.tasks
        val = task.val if task.val != begun.scenario.tasks[0].val else None
        old_domains = set(map(normalize_name, domains_of(RunFolder(str(given.parent)))))
        check_data = {}
        for name, path in given.check.data.items():
            if normalize_name(name) == normalize_name(task.name) and normalize_name(name) not in old_domains:
                val = val or SplitSpec(ann_file=path)
            else:
                check_data[name] = path
        # Until the training is over, the old domains must keep the images that the parent was scored on.
        return cls(val, check_data, begun.check.data) if is_finished else cls(val, {}, check_data)

    def judged(self, update: Model, parent: Model, given: Settings) -> list[LateLabels]:
        """What both models find on these labels."""
        settings = given.model_copy(update=dict(check=given.check.model_copy(update=dict(data=self.check_data))))
        judge = LateJudge(update, parent, settings, stored_evidence(update.folder))
        return [*judge.of_old_domains(), *([judge.of_new_domain(self.val)] if self.val else [])]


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
    late_flags = begun and _LateFlags.of(given, begun.settings, was_finished)
    if begun and late_flags:
        experiment = _as_begun(experiment, begun, late_flags)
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
        late = late_flags.judged(update, parent, given) if late_flags else []
        verdict = _judged(update, parent, late, experiment.settings, limits, ThresholdRule.parse(gate.thresholds))
        write_verdict(update.folder, verdict)
        write_report([update.folder], update.folder.report)
    return verdict


def _gate_spec(settings: Settings, flags: GateFlags, parent: RunFolder, begun: RunFolder | None) -> GateSpec:
    """The flags, over the limits that the update has had so far, or else its parent."""
    gate = begun.read_experiment(builds=False).settings.gate if begun else None
    limits, rule = _latest_limits(begun if begun and (gate or read_verdict(begun)) else parent)
    parse = partial(
        parse_limits, flags.max_drop, settings.scenario.classes, flags.max_precision_drop, flags.max_recall_drop
    )
    limits = parse(inherited=limits)
    chosen = dict(limits=asdict(limits), thresholds=str(ThresholdRule.parse(flags.thresholds or rule)))
    if limits != parse():
        logger.info('With those that were set before, the limits are: %s', limits.as_flags())
    if gate:
        return gate.model_copy(update=chosen)
    # An update that was begun before format 3 goes on, whatever its parent's verdict.
    clearance = clear(parent, force=flags.force or begun is not None)
    if clearance.forced:
        logger.info('%s', clearance.summary)
    return GateSpec.model_validate(dict(chosen, forced=clearance.forced, ancestors=clearance.lineage))


def _latest_limits(folder: RunFolder) -> tuple[Limits, str]:
    """The limits and the rule for thresholds of a run's verdict, or else those that it was started with."""
    if verdict := read_verdict(folder):
        return verdict.limits, verdict.thresholds.rule if verdict.thresholds else BEST_F1
    gate = folder.read_experiment(builds=False).settings.gate
    return (Limits.from_json(gate.limits), gate.thresholds) if gate else (Limits(), BEST_F1)


def _as_begun(experiment: Experiment, begun: Experiment, late: _LateFlags) -> Experiment:
    """Late labels, and the flags that say how to read them, are no change of the config."""

    def restore(config: ConfigDict) -> None:
        task = config.scenario.tasks[0]
        task.pop('val', None)
        task.update({key: value for key, value in begun.config.scenario.tasks[0].items() if key == 'val'})
        if late.val or late.check_data:
            config.scenario.update({key: begun.config.scenario[key] for key in ('class_map', 'drop_empty')})
            config.scenario.keep_empty = begun.settings.scenario.keep_empty
        config.check.data = late.for_training

    return _changed(experiment, restore)


def _changed(experiment: Experiment, change: Callable[[ConfigDict], None]) -> Experiment:
    config = copy.deepcopy(experiment.config)
    change(config)
    return experiment_of(config, RunFolder(experiment.settings.work_dir).config)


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
