"""Judges any two models on labelled images, however they were trained. Files of predictions may stand for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.names import normalize_name
from mmclad.config.schema import IGNORE, EvaluationSpec
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.datasets.scenario import Split
from mmclad.deploy.diff import reviewed
from mmclad.deploy.gating import GateOptions
from mmclad.deploy.labels import Labels
from mmclad.deploy.models import Model, shared_labels
from mmclad.deploy.run import AnyModel, Run, open_model
from mmclad.deploy.testing import check_not_labelled_by, given_split, predict_splits, unseen_split
from mmclad.deploy.thresholds import thresholds_on
from mmclad.errors import InputError
from mmclad.evaluation.detections import Predicted, pool
from mmclad.evaluation.operating_points import BEST_F1, ThresholdRule
from mmclad.evaluation.prediction_files import AMBIGUOUS_IDS, listed_classes, read_predictions
from mmclad.files import portable_path
from mmclad.gate.evidence import OLD, Evidence
from mmclad.gate.judging import Judged, judge
from mmclad.gate.limits import check_measurable, set_limits, with_min_gain
from mmclad.gate.verdict import ChosenThresholds, Verdict
from mmclad.runs.check_sets import Provenance


class StoredPredictions(Model):
    """A COCO file of what some model found. Unless it lists its classes, it has those of the labels."""

    may_be_oracle = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.classes = listed_classes(path)
        self._path = path
        self._lists_classes = bool(self.classes)

    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        raise InputError(f'{self.name} holds predictions, and cannot make any. Give the model.')

    def on_splits(self, splits: Sequence[Split], classes: Sequence[str], labels: np.ndarray) -> list[Predicted]:
        """What it has for each split, whose ``classes`` its own have the ``labels`` of."""
        frames = [frame for split in splits for frame in split.frames]
        if self._lists_classes:
            own = FrameTable(self.classes, range(len(self.classes)), frames)
            found = read_predictions(self._path, own).relabelled(labels)
        elif len({tuple(split.category_ids) for split in splits}) > 1:
            raise InputError(AMBIGUOUS_IDS.format(self.name, 'categories'))
        else:
            found = read_predictions(self._path, FrameTable(list(classes), splits[0].category_ids, frames))
            found = found.relabelled(labels)
        parts = []
        for split in splits:
            is_ours = found.images < len(split.frames)
            parts.append(Predicted(split.frames, found.only(is_ours)))
            found = replace(found, images=found.images - len(split.frames)).only(~is_ours)
        return parts


def open_judged(model: AnyModel) -> Model:
    """As ``open_model``, but a JSON file is taken for a model's predictions."""
    if isinstance(model, str | Path) and (path := portable_path(str(model))).suffix.lower() == '.json':
        return StoredPredictions(path)
    return open_model(model)


def judge_pair(old: Model, new: Model, options: GateOptions, labels: Mapping[str, Labels]) -> Judged:
    """Judge two detectors on the classes that they share, by labelled images of some domains, answers, or both."""
    if not (labels or options.answers):
        raise InputError('Give labelled images to judge the two models on, with --data NAME=PATH, or --answers.')
    usual = old.classes or new.classes or _classes_of(labels)
    old.classes = old.classes or usual
    new.classes = new.classes or usual
    classes = old.classes
    of_old, of_new = shared_labels(classes, new.classes)
    limits = set_limits(options.drops, [classes[label] for label in of_old if label >= 0])
    limits = with_min_gain(limits, options.min_gain, list(labels), next(iter(labels)) if len(labels) == 1 else None)
    review = reviewed(old, new, options.answers, limits) if options.answers else None
    spec = old.evaluation if isinstance(old, Run) else EvaluationSpec()
    evidence: list[Evidence] = []
    verdict = Verdict(spec.metric, [], limits, [])
    if labels:
        rules = (model.shipped['threshold_rule'] for model in (old, new) if model.shipped)
        rule = ThresholdRule.parse(options.thresholds or next(filter(None, rules), BEST_F1))
        splits = _splits(old, new, labels, of_old)
        check_measurable(limits, {split.task: split.frames for split in splits}, classes, '--data')
        before = _predicted(old, splits, classes, of_old)
        after = _predicted(new, splits, classes, of_new)
        for split, parent, now in zip(splits, before, after, strict=True):
            check_not_labelled_by(old, split, parent.found)
            check_not_labelled_by(new, split, now.found)
            provenance = Provenance(classes, maybe_trained_on=split.name == 'train')
            evidence.append(Evidence(split.task, OLD, split.frames, now.found, parent.found, provenance=provenance))
        thresholds = _shipped_thresholds(old, of_old, classes, pool(before), spec, rule)
        own_thresholds = _shipped_thresholds(new, of_new, classes, pool(after), spec, rule)
        verdict = _of_labelled_classes(judge(evidence, classes, spec, limits, thresholds, own_thresholds))
    dropped = [name for name, label in zip(classes, of_old, strict=True) if label < 0]
    return Judged(replace(verdict, is_update=False, dropped_classes=dropped, review=review), evidence, classes, spec)


def _classes_of(labels: Mapping[str, Labels]) -> list[str]:
    names: dict[str, str] = {}
    for part in labels.values():
        renamed = {normalize_name(old): new for old, new in part.mapping.items()}
        for name in part.as_written('val')[0].classes:
            if (target := renamed.get(normalize_name(name), name)) and normalize_name(target) != IGNORE:
                names.setdefault(normalize_name(target), target)
    return list(names.values())


def _splits(old: Model, new: Model, labels: Mapping[str, Labels], of_old: np.ndarray) -> list[Split]:
    """Each domain's images that neither model trained on, with the boxes of the classes that both have."""
    needs_images = not (isinstance(old, StoredPredictions) and isinstance(new, StoredPredictions))
    trained = Fingerprints.join([old.trained_on, new.trained_on])
    splits = [unseen_split(given_split(old, part, needs_images=needs_images)[1], trained) for part in labels.values()]
    if (of_old >= 0).all():
        return splits
    return [
        replace(split, frames=[frame.only(of_old[frame.labels] >= 0) for frame in split.frames]) for split in splits
    ]


def _predicted(model: Model, splits: Sequence[Split], classes: Sequence[str], labels: np.ndarray) -> list[Predicted]:
    """What a model finds, with the old model's labels."""
    if isinstance(model, StoredPredictions):
        return model.on_splits(splits, classes, labels)
    return [replace(part, found=part.found.relabelled(labels)) for part in predict_splits(model, splits)]


def _shipped_thresholds(
    model: Model,
    labels: np.ndarray,
    classes: Sequence[str],
    found: Predicted,
    spec: EvaluationSpec,
    rule: ThresholdRule,
) -> ChosenThresholds:
    """A run's or an export's own thresholds, by the names of ``classes``. Another model's are chosen on the labels."""
    if not (isinstance(model, Run) or (model.shipped and model.shipped['threshold_rule'] == str(rule))):
        note = f'{model.name} has none by this rule, so they are chosen on these labels.'
        return replace(thresholds_on(found, classes, spec, rule), notes=[note])
    own = model.thresholds(str(rule))
    named = {classes[label]: score for label, score in zip(labels.tolist(), own.values(), strict=True) if label >= 0}
    return ChosenThresholds(str(rule), dict.fromkeys(classes) | named, [])


def _of_labelled_classes(verdict: Verdict) -> Verdict:
    """A public model has dozens of classes that these labels are not about."""
    listed = [name for name in verdict.classes if any(line.name == name for line in verdict.listed_lines)]
    return replace(verdict, classes=listed, lines=[line for line in verdict.lines if line.name in (None, *listed)])
