"""Takes an update from its checks to its verdict, or judges a finished one again."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from mmengine.config import ConfigDict

from mmclad.config.experiment import Experiment, experiment_of
from mmclad.config.schema import GateSpec, Settings, SplitSpec, normalize_name
from mmclad.deploy.diff import reviewed
from mmclad.deploy.further_evidence import LateEvidence, LateJudge, memory_evidence, model_labelled
from mmclad.deploy.labels import Labels
from mmclad.deploy.models import Model
from mmclad.deploy.run import AnyModel, Run
from mmclad.deploy.thresholds import choose_thresholds
from mmclad.errors import InputError
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.operating_points import BEST_F1, ThresholdRule
from mmclad.gate.clearance import clear, clearance_text
from mmclad.gate.evidence import OLD, stored_evidence
from mmclad.gate.judging import Judged, judge, unchecked_labels
from mmclad.gate.limits import Drops, Limits, check_measurable, read_limits, set_limits, with_min_gain
from mmclad.gate.tracking import log_verdict
from mmclad.gate.verdict import Verdict, read_verdict, write_verdict
from mmclad.report.page import write_report
from mmclad.runs.check_data import check_sets_with_images
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)

# The keys of a scenario that say how its labels are read.
_READING_KEYS = ('class_map', 'drop_empty', 'keep_empty', 'reviewed')


@dataclass(frozen=True)
class GateOptions:
    """How a model is to be judged. An update inherits what they leave out."""

    drops: Drops = field(default_factory=dict)
    thresholds: str | None = None  # their rule
    force: bool = False
    min_gain: Mapping[str, float] = field(default_factory=dict)  # by domain
    answers: Path | None = None

    def over_file(self, path: Path) -> 'GateOptions':
        """With the limits of a file, wherever these options set none."""
        drops, min_gain, thresholds = read_limits(path)
        return replace(
            self,
            drops={measure: {**drops[measure], **self.drops.get(measure, {})} for measure in drops},
            min_gain={**min_gain, **self.min_gain},
            thresholds=self.thresholds or thresholds,
        )


def run_update(
    parent: Run,
    experiment: Experiment,
    options: GateOptions,
    launcher: str | None,
    resume: bool,
    teachers: Sequence[AnyModel] = (),
) -> None:
    """Train an update unless it is finished, on what any ``teachers`` label first. The first rank then judges it."""
    given = experiment.settings
    folder = RunFolder(given.work_dir)
    has_begun = resume and folder.has_progress
    if has_begun and folder.read_record().parent != parent.record.id:
        raise InputError(f'Cannot resume {folder.path}, which was started from another run than this.')
    begun = folder.read_experiment(builds=False) if has_begun else None
    finished = FinishedRun(folder.path) if has_begun and folder.is_finished else None
    started_with = begun.settings if begun else None
    if resume and not begun:
        started_with = _started_with(folder, parent)
    gate = _gate_spec(given.scenario.classes, options, parent, started_with, finished)
    late = _LateLabels.of(given, begun.settings, parent, is_finished=bool(finished)) if begun else None
    if begun and late:
        experiment = _as_begun(experiment, begun, late)
    if not finished:
        checks = check_sets_with_images(parent, experiment.settings, adds_images=True, is_quiet=True)
        old_footage = {check.name: check.frames for check in checks if check.is_labelled}
        check_measurable(Limits.from_json(gate.limits), old_footage, parent.classes, '--check-data')
    if not begun:
        gate.model_labelled = model_labelled(parent, given)
    experiment = _changed(experiment, lambda config: config.update(gate=ConfigDict(gate.model_dump())))
    from mmclad import jobs  # only now, so that a mistake shows before torch has loaded

    with ExitStack() as stack:
        if teachers and not finished:
            from mmclad.deploy.label_requests import labels_for_update

            stack.enter_context(labels_for_update(parent, experiment, teachers, launcher, resume))
        is_main = jobs.train(experiment, launcher, resume, writes_report=False)
    if is_main:
        _judge_update(Run(folder.path), parent, given, gate, late, options, '--check-data')


def judge_again(update: Run, parent: Run, options: GateOptions, labels: Mapping[str, Labels]) -> Judged:
    """Judge a finished update by other limits, or on further ``labels`` of its domains. Nothing is trained."""
    settings = update.settings
    gate = _gate_spec(update.classes, options, parent, settings, update)
    given = settings.model_copy(deep=True)
    given.check.data = {name: part.as_setting(str(part.data)) for name, part in labels.items()}
    for part in labels.values():
        reading = part.scenario(update.classes, settings.scenario.class_map)
        keys = dict(keep_empty=None, reviewed=None) | reading
        given.scenario = given.scenario.model_copy(update={key: keys[key] for key in _READING_KEYS})
    late = _LateLabels.of(given, settings, parent, is_finished=True)
    return _judge_update(update, parent, given, gate, late, options, '--data')


def parent_of(update: Model) -> Run:
    """The run that an update was built on, where that was then."""
    if not (isinstance(update, Run) and update.is_update):
        raise InputError(f'{update.name} is no update, so give the model to judge after it: mmclad gate OLD NEW.')
    if not (parent := update.find_parent()):
        raise InputError(
            f'The run that {update.name} was built on is no longer in {update.settings.parent}. Say where it is: '
            f'mmclad gate PARENT {update.name}.'
        )
    return Run(parent.path)


def is_built_on(new: Model, old: Model) -> bool:
    """Whether one model is an update of the other."""
    return isinstance(new, Run) and isinstance(old, Run) and new.record.parent == old.record.id


@dataclass(frozen=True)
class _LateLabels:
    """The labels that a resumed command names, and the update did not begin with."""

    val: SplitSpec | None  # of its own domain
    check_data: dict[str, str]  # of old domains
    for_training: dict[str, str]  # the check data that is not late

    @classmethod
    def of(cls, given: Settings, begun: Settings, parent: FinishedRun, is_finished: bool) -> '_LateLabels':
        (task,) = given.scenario.tasks
        val = task.val if task.val != begun.scenario.tasks[0].val else None
        old_domains = set(map(normalize_name, parent.domains))
        check_data = {}
        for name, path in given.check.data.items():
            if normalize_name(name) == normalize_name(task.name) and normalize_name(name) not in old_domains:
                val = val or SplitSpec(ann_file=path)
            else:
                check_data[name] = path
        # Until the training is over, the old domains must keep the images that the parent was scored on.
        return cls(val, check_data, begun.check.data) if is_finished else cls(val, {}, check_data)

    def judged(self, update: Run, parent: Run, given: Settings) -> list[LateEvidence]:
        """What both models find on these labels."""
        if not (self.val or self.check_data):
            return []
        settings = given.model_copy(update=dict(check=given.check.model_copy(update=dict(data=self.check_data))))
        judge = LateJudge(update, parent, settings, stored_evidence(update))
        return [*judge.of_old_domains(), *([judge.of_new_domain(self.val)] if self.val else [])]


def _started_with(folder: RunFolder, parent: Run) -> Settings | None:
    """The settings of a start of this update that stopped before any checkpoint. Its limits still hold."""
    has_config = folder.has_record and folder.stored_config.is_file()
    if has_config and folder.read_record().parent == parent.record.id:
        return folder.read_experiment(builds=False).settings
    return None


def _gate_spec(
    classes: Sequence[str], options: GateOptions, parent: Run, begun: Settings | None, finished: FinishedRun | None
) -> GateSpec:
    """The options, over the limits that the update has had so far, or else its parent."""
    stored = begun.gate if begun else None
    verdict = read_verdict(finished) if finished else None
    if verdict or stored:
        inherited, rule = _limits_so_far(verdict, stored)
    else:
        inherited, rule = _limits_so_far(read_verdict(parent), parent.settings.gate)
        inherited = replace(inherited, min_gain={})  # a gain was demanded of that one update
    limits = set_limits(options.drops, classes, inherited)
    chosen = dict(limits=asdict(limits), thresholds=str(ThresholdRule.parse(options.thresholds or rule)))
    if limits != set_limits(options.drops, classes):
        logger.info('With those that were set before, the limits are: %s', limits.as_flags())
    if stored:
        return stored.model_copy(update=chosen)
    clearance = clear(parent, force=options.force or begun is not None)  # what has begun may go on
    if clearance.forced:
        logger.info('%s', clearance_text(clearance.as_json()))
    return GateSpec.model_validate(dict(chosen, forced=clearance.forced, ancestors=clearance.lineage))


def _limits_so_far(verdict: Verdict | None, stored: GateSpec | None) -> tuple[Limits, str]:
    """The limits and the rule for thresholds of a run's verdict, or else those that it was started with."""
    if verdict:
        return verdict.limits, verdict.thresholds.rule if verdict.thresholds else BEST_F1
    return (Limits.from_json(stored.limits), stored.thresholds) if stored else (Limits(), BEST_F1)


def _as_begun(experiment: Experiment, begun: Experiment, late: _LateLabels) -> Experiment:
    """Late labels, and the flags that say how to read them, are no change of the config."""

    def restore(config: ConfigDict) -> None:
        task = config.scenario.tasks[0]
        task.pop('val', None)
        task.update({key: value for key, value in begun.config.scenario.tasks[0].items() if key == 'val'})
        if late.val or late.check_data:
            # Not `update`, which would merge the two class maps.
            for key in _READING_KEYS:
                config.scenario[key] = getattr(begun.settings.scenario, key)
        config.check.data = late.for_training

    return _changed(experiment, restore)


def _changed(experiment: Experiment, change: Callable[[ConfigDict], None]) -> Experiment:
    config = copy.deepcopy(experiment.config)
    change(config)
    return experiment_of(config, RunFolder(experiment.settings.work_dir).config)


def _judge_update(
    update: Run,
    parent: Run,
    given: Settings,
    gate: GateSpec,
    late: _LateLabels | None,
    options: GateOptions,
    data_flag: str,
) -> Judged:
    """Store an update's verdict, and its report."""
    limits = Limits.from_json(gate.limits)
    rule = ThresholdRule.parse(gate.thresholds)
    review = reviewed(parent, update, options.answers, limits) if options.answers else None
    with update.folder.claim(resume=True):
        supplied = late.judged(update, parent, given.model_copy(update=dict(gate=gate))) if late else []
        evidence = stored_evidence(update, [part.evidence for part in supplied])
        old = {part.domain: part for part in evidence if part.footage == OLD and part.is_labelled}
        check_measurable(limits, {domain: part.frames for domain, part in old.items()}, parent.classes, data_flag)
        labelled = list(dict.fromkeys(part.domain for part in evidence if part.is_labelled))
        limits = with_min_gain(limits, options.min_gain, labelled, usual=update.results.rows[-1])
        for part in supplied:
            part.store(update, given)
            update = Run(update.path)  # its check sets have changed
        unchecked = [label for label in unchecked_labels(evidence, len(update.classes)) if label < len(parent.classes)]
        evidence += memory_evidence(update, parent, unchecked)
        on_check_sets = {domain: Predicted(part.frames, part.parent) for domain, part in old.items()}
        thresholds = choose_thresholds(parent, parent, rule, on_check_sets)
        own_thresholds = choose_thresholds(update, update, rule)
        verdict = judge(evidence, update.classes, update.evaluation, limits, thresholds, own_thresholds)
        earlier = read_verdict(update)
        verdict = replace(verdict, review=review or (earlier.review if earlier else None)).after(earlier)
        write_verdict(update.folder, verdict)
        write_report([update], update.folder.report)
        log_verdict(update, verdict)
    return Judged(verdict, evidence, update.classes, update.evaluation)
