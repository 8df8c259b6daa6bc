"""Scores any detector on labels, or a finished run again on its held-out images. Nothing is written."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from mmclad.config.names import SplitName
from mmclad.config.schema import EvaluationSpec, ScenarioSpec
from mmclad.datasets.checks import check_boxes, check_empty_frames, check_images
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.formats.discovery import label_sets
from mmclad.datasets.frames import distinct_frames, scene_attributes
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.scenario import Scenario, Split
from mmclad.deploy.labels import Labels
from mmclad.deploy.models import Model
from mmclad.deploy.run import Run
from mmclad.engine.cores import Launch
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections, Predicted, pool_distinct
from mmclad.evaluation.own_predictions import OwnPredictions
from mmclad.evaluation.precision import score
from mmclad.evaluation.slices import SIZE, UNSET, AttributeIndex, parse_keys, slice_scores
from mmclad.evaluation.summary import CLASS_FIGURES
from mmclad.logs import ProgressBar
from mmclad.results import Results
from mmclad.runs.check_sets import Provenance
from mmclad.runs.results import detection_results

logger = logging.getLogger(__name__)

_TRAINED_ON: SplitName = 'train'  # the name of a split that the model has trained on in whole
_FIRST_LOOK = 100  # images, in which a model's own boxes would show


def score_model(model: Model, labels: Labels, split: str | None, by: Sequence[str], launcher: str | None) -> Results:
    """One row of results: on the ``labels`` if they name any, and otherwise on a run's own held-out images."""
    if labels.val_data or labels.data:
        spec = model.built_experiment.settings.evaluation if isinstance(model, Run) else EvaluationSpec()
        scenario, given = given_split(model, labels, split)
        spec = spec.model_copy(update=dict(split=given.name))
        splits = [unseen_split(given, model.trained_on)]
        labelled = [list(range(len(model.classes)))]
    elif isinstance(model, Run):
        scenario = model.built_experiment.settings.scenario
        spec, splits = _own_splits(model)
        labelled = [_labels_of(split, column, model) for column, split in enumerate(splits)]
    else:
        raise InputError(f'{model.name} has no held-out images of its own. Give labelled ones with --data.')
    _check_slice_keys(splits, by)
    parts = predict_splits(model, splits, launcher)
    if labels.val_data or labels.data:
        check_not_labelled_by(model, splits[0], parts[0].found)
    scores = [score(part.frames, part.found, model.classes, spec) for part in parts]
    row = model.results.rows[-1] if isinstance(model, Run) else model.name
    results = detection_results(scenario, spec, [row], [split.task for split in splits], len(splits), [scores])
    if labels.val_data or labels.data:
        results['data'] = labels.val_data or labels.data
    if any(split.name == _TRAINED_ON for split in splits):
        results['trained_on'] = True
    if by:
        results['slices'] = slice_scores(pool_distinct(parts, labelled), by, model.classes, spec)
    return _as_one_row(model.results if isinstance(model, Run) else dict(run=None), results)


def score_stream(run: Run, options: Mapping[str, Any], launcher: str | None) -> Results:
    """One row of results for a finished classification run."""
    from mmclad.classification.trainer import StreamTrainer
    from mmclad.engine.distributed import Ranks
    from mmclad.jobs import open_trainer

    with Ranks(launcher) as ranks, open_trainer(run.experiment(options), ranks) as trainer:
        assert isinstance(trainer, StreamTrainer)
        return _as_one_row(run.results, trainer.test(run.folder, run.results))


def given_split(
    model: Model, labels: Labels, name: str | None = None, needs_images: bool = True
) -> tuple[ScenarioSpec, Split]:
    """A user's labels in a model's classes. If they have several splits, that of this name, or else test or val."""
    labels = replace(labels, data=labels.val_data, val_data=None) if labels.val_data else labels
    splits = [part.split for part in label_sets(labels.path)]
    if len(splits) > 1 and not name:
        name = 'test' if 'test' in splits else 'val'
        logger.info('The labels have several splits, and %s is scored. --split chooses another.', name)
    wanted: Any = name or 'val'
    earlier_map = model.settings.scenario.class_map if isinstance(model, Run) else _synonyms(model, labels, wanted)
    keys = labels.scenario(model.classes, earlier_map)
    task = dict(name=labels.name.strip(), val=keys['tasks'][0]['train'], test=keys['tasks'][0]['train'])
    scenario = Scenario(ScenarioSpec.model_validate(keys | dict(tasks=[task], hold_out=None)))
    (split,) = scenario.splits(wanted)
    if not split.is_labelled and wanted == 'test':
        logger.warning('%s has no labels, so scores are on val.', split.ann_file)
        (split,) = scenario.splits('val')
    try:
        check_images([split] if needs_images else [])
        check_boxes([split])
        check_empty_frames(scenario, [split])
        scenario.note_unused_files()
    finally:  # what was left out may be why the split is refused
        scenario.warn_of_findings()
    return scenario.spec, split


def unseen_split(split: Split, trained: Fingerprints) -> Split:
    """Without the images that were trained on, unless there are no others. Then it is renamed to say so."""
    frames = unseen_frames(split.frames, trained) if len(trained) else split.frames
    if all(frame.crowd.all() for frame in frames):
        logger.info('The model was trained on these images, so its scores say nothing of other footage.')
        return replace(split, name=_TRAINED_ON)
    if left_out := len(split.frames) - len(frames):
        logger.info('Left out %d images that the model was trained on, or on near-duplicates of them.', left_out)
    return replace(split, frames=frames)


def predict_splits(model: Model, splits: Sequence[Split], launcher: str | None = 'none') -> list[Predicted]:
    """What a model finds on each split, from one pass over their images."""
    frames = distinct_frames(frame for split in splits for frame in split.frames)
    with model.working(launcher), closing(ProgressBar(len(frames), visible=Launch.of(launcher).is_main)) as bar:
        found = model.on_frames(frames, partial(bar.advance, status='scoring'))
    by_image = {frame.path: boxes for frame, boxes in zip(frames, found, strict=True)}
    return [
        Predicted(split.frames, Detections.join([by_image[frame.path] for frame in split.frames])) for split in splits
    ]


def check_not_labelled_by(model: Model, split: Split, found: Detections) -> None:
    """Refuse labels that are the model's own predictions, on which it would be perfect."""
    if model.may_be_oracle:
        return
    sample = range(0, len(split.frames), len(split.frames) // _FIRST_LOOK + 1)
    frames = [split.frames[at] for at in sample]
    if OwnPredictions.of(frames, list(map(found.of_image, sample))).is_all:
        raise InputError(f"The labels in {split.ann_file} are the predictions of {model.name}. Give a person's.")


def _as_one_row(earlier: Mapping[str, Any], row: Mapping[str, Any]) -> Results:
    summary = {name: value for name, value in row['summary'].items() if name in ('average', *CLASS_FIGURES)}
    return Results({**earlier, **row}, extra_rows={}, summary=summary)


def _synonyms(model: Model, labels: Labels, split: Any) -> dict[str, str | None]:
    """Other people named a public model's classes, so their words for the labels' classes count."""
    names = labels.boxed_classes(split)
    matched = {name: theirs for name, theirs in ClassGraph.load().match(names, model.classes).items() if name != theirs}
    if matched:
        logger.info(
            "In the model's words: %s", listing((f'{name} is {theirs}' for name, theirs in matched.items()), 100)
        )
    return dict(matched)


def _own_splits(run: Run) -> tuple[EvaluationSpec, list[Split]]:
    from mmclad.detection.update_plans import plan_kind

    settings = run.built_experiment.settings
    return plan_kind(settings).splits_to_test(settings, run)


def _labels_of(split: Split, column: int, run: Run) -> list[int]:
    """The classes that are labelled in a split. A check set states them, and otherwise the scenario does."""
    if split.ann_file == run.folder.check:
        return run.check_sets[column].provenance.labels(run.classes)
    return Provenance.of_task(run.built_experiment.settings.scenario, split.task).labels(run.classes)


def _check_slice_keys(splits: Sequence[Split], by: Sequence[str]) -> None:
    """Refuse a key that no image has, before any image is scored."""
    if not (crossed := parse_keys(by).values()):
        return
    index = AttributeIndex([frame for split in splits for frame in split.frames])
    for keys in crossed:
        index.slices(keys)
    bare = [split.task for split in splits if not any(map(scene_attributes, split.frames))]
    if bare and any(keys != [SIZE] for keys in crossed):
        logger.warning('The images of %s have no attributes, so they count under %s.', listing(bare), UNSET)
