"""Finished runs as reports see them, grouped where they differ in their seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmclad.errors import InputError
from mmclad.evaluation.bootstrap import Difference, draws, resampled_accuracy, resampled_precision
from mmclad.evaluation.matching import match
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.summary import CropLabels, mean_of_defined, summarise, summarise_stream
from mmclad.files import read_json
from mmclad.runs.run import FinishedRun

# Beside the keys that may change on a resume, these do not make a variant.
_IGNORED = ('seed', 'check', 'keep_images', 'custom_imports', 'test_dataloader')


@dataclass(frozen=True)
class Resampled:
    """Each summary figure and each class's final score: on the real images first, then on each resample."""

    summary: dict[str, np.ndarray]
    per_class: dict[str, np.ndarray]

    @classmethod
    def mean(cls, runs: Sequence['Resampled']) -> 'Resampled':
        """The mean over runs, draw by draw."""

        def averaged(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
            return {name: np.mean([part[name] for part in parts], axis=0) for name in parts[0]}

        return cls(averaged([run.summary for run in runs]), averaged([run.per_class for run in runs]))

    def differences(self, other: 'Resampled') -> dict[str, dict[str, Difference]]:
        """The change from each figure of this run to the other's."""
        return {
            part: {name: Difference.between(values, getattr(other, part)[name]) for name, values in figures.items()}
            for part, figures in vars(self).items()
        }


def resampled(run: FinishedRun, resamples: int) -> Resampled:
    """Score a run's stored predictions on the real images, and on so many bootstrap resamples of them."""
    classes = run.classes
    if run.is_detection:
        scores = _precisions(run, resamples)
        summary = summarise(mean_of_defined(scores), run.results.known)
        final = scores[:, -1]
        return Resampled(summary, dict(zip(classes, mean_of_defined(final.transpose(2, 0, 1)), strict=True)))
    rows = [read_json(run.folder.labels_file(row)) for row in range(len(run.results.rows))]
    scores = resampled_accuracy(CropLabels(**read_json(run.folder.samples_file)), rows, len(classes), resamples)
    return Resampled(summarise_stream(scores), dict(zip(classes, scores[:, -1].T, strict=True)))


def _precisions(run: FinishedRun, resamples: int) -> np.ndarray:
    """The average precision by draw, row, column and class."""
    results = run.results
    spec = run.evaluation
    thresholds = iou_thresholds(spec.metric, run.classes, spec)
    scores = np.empty((resamples + 1, len(results.rows), len(results.columns), len(run.classes)))
    for column, name in enumerate(results.columns):
        truth = run.truth(column)
        weights = draws(name, len(truth.frames), resamples)
        for row in range(len(results.rows)):
            matches = match(truth.frames, run.predicted(row, column, truth).found, thresholds, spec.interpolation)
            scores[:, row, column] = resampled_precision(matches, weights, spec.interpolation)
    return scores


def check_comparable(first: FinishedRun, other: FinishedRun) -> None:
    """Refuse two runs that were not scored in the same way on the same labels."""
    refusal = f'Cannot compare {first.path} with {other.path}'
    theirs = _conditions(other)
    for key, value in _conditions(first).items():
        if theirs[key] != value:
            trial = ' A trial does not compare with a full run.' if key == 'limit' else ''
            raise InputError(f'{refusal}: "{key}" is {value} in one and {theirs[key]} in the other.{trial}')
    for name, digest in first.truth_digests.items():
        if other.truth_digests[name] != digest:
            raise InputError(f'{refusal}: "{name}" was scored on other images or boxes.')


def _conditions(run: FinishedRun) -> dict[str, Any]:
    """What two runs must share for their scores to compare."""
    results = run.results
    shared = {key: results.get(key) for key in ('track', 'split', 'metric', 'interpolation', 'classes')}
    shared |= dict(limit=results.run['limit'], columns=sorted(results.columns))
    return shared | dict(class_iou=results['class_iou'] if results.metric == 'challenge' else None)


@dataclass(frozen=True)
class Variant:
    """The runs of one config, which differ only in their seed, or also in the order of their tasks."""

    name: str
    keys: dict[str, Any]  # those in which the variants differ
    runs: list[FinishedRun]
    notes: dict[str, str] = field(default_factory=dict)  # text for more columns
    has_orders: bool = False

    def by_repeat(self) -> dict[object, FinishedRun]:
        """Its runs, by what pairs each with a run of another variant."""
        return {(run.results.run['seed'], *(run.results.columns if self.has_orders else ())): run for run in self.runs}


def group(runs: Sequence[FinishedRun]) -> list[Variant]:
    """Sort runs into variants, in the order in which they first appear."""
    groups: dict[str, tuple[dict[str, Any], list[FinishedRun]]] = {}
    for run in runs:
        keys = _keys(run)
        _, members = groups.setdefault(repr(sorted(keys.items())), (keys, []))
        for other in members:
            if other.results['run']['seed'] == run.results['run']['seed']:
                raise InputError(f'{other.path} and {run.path} have one config and seed. Leave one out.')
        members.append(run)
    configs = [keys for keys, _ in groups.values()]
    differing = [key for key in {key: None for keys in configs for key in keys} if len(_values(configs, [key])) > 1]

    naming: list[str] = []
    for key in sorted(differing, key=lambda key: (key != 'methods', key.count('.'))):
        if len(_values(configs, [*naming, key])) > len(_values(configs, naming)):
            naming.append(key)
    return [
        Variant(_name(keys, naming or ['methods']), {key: keys.get(key) for key in differing}, members)
        for keys, members in groups.values()
    ]


def _keys(run: FinishedRun) -> dict[str, Any]:
    experiment = run.stored_experiment
    methods = ' + '.join(method.type for method in experiment.config.methods)
    keys = experiment.decisive_keys(_IGNORED)
    keys['methods'] = methods or ('joint training' if experiment.settings.joint else 'fine-tuning')
    return keys | dict(parent=run.results['run']['parent'])


def _values(configs: Sequence[dict[str, Any]], keys: Sequence[str]) -> set[str]:
    return {repr([config.get(key) for key in keys]) for config in configs}


def _name(keys: dict[str, Any], naming: Sequence[str]) -> str:
    parts = [keys[key] if key == 'methods' else f'{key}={keys[key]}' for key in naming if key in keys]
    return ', '.join(parts) or f'without {naming[0]}'
