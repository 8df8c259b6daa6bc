"""Tells a user that a finished run learned next to nothing, and works out the likely causes."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from mmclad.config.experiment import Experiment
from mmclad.config.names import normalize_name
from mmclad.config.options import entries
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import ENOUGH
from mmclad.datasets.scenario import Scenario
from mmclad.errors import InputError, listing, printable
from mmclad.evaluation.summary import first_rows
from mmclad.models.building import ModelBuilder
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

_NEXT_TO_NOTHING = 5  # points of mAP50
_FEW_STEPS = 1000
_FEW_BOXES = 100
_SMALL_SIDE = 16  # pixels of the model's input


def shortfall(run: FinishedRun) -> str | None:
    """What to say before the scores, if a full run failed to learn a domain or a well-measured class of it."""
    if not run.is_detection or run.settings.limit:
        return None
    results = run.results
    experiment = run.stored_experiment
    folder = run.folder
    for column, row in enumerate(first_rows(len(results.columns), results.known).tolist()):
        cell = results['scores'][row][column]
        scores = [cell['per_class'][name]['mAP50'] for name in results['classes']]
        low = [label for label, score in enumerate(scores) if score is not None and score < _NEXT_TO_NOTHING]
        if not low:
            continue
        held_out = run.truth(column).frames
        subject = f'"{results["columns"][column]}": its mAP50 is {cell["mAP50"]:.1f}'
        learned_others = cell['mAP50'] >= _NEXT_TO_NOTHING
        if learned_others:
            if not (low := [label for label in low if _count(held_out, label) >= ENOUGH]):
                continue
            named = (f'{results["classes"][label]} (AP50 {scores[label]:.1f})' for label in low)
            subject = f'{listing(named)} in "{results["columns"][column]}"'
        causes = list(_of_the_model(experiment, low))
        if (steps := sum(results['run']['steps'][: row + 1])) < _FEW_STEPS:
            advice = 'Raise train_cfg.max_epochs or max_iters.'
            causes.append(f'It took {steps} steps, and a class needs about {_FEW_STEPS}. {advice}')
        # A wrong rate spares no class. And a healthy R-CNN's loss rises, once its RPN proposes objects to classify.
        if not learned_others:
            causes += _of_the_loss(folder)
        causes += _of_the_data(experiment, column, held_out, low)
        other = f'The held-out labels may differ from the training labels. Look at the pictures in {folder.report}.'
        lines = [f'This run learned next to nothing of {subject}. Likely causes:']
        lines += [f'- {cause}' for cause in causes or [other]]
        return '\n'.join(map(printable, lines))
    return None


def _of_the_model(experiment: Experiment, labels: Sequence[int]) -> Iterator[str]:
    settings = experiment.settings
    if not ModelBuilder.of(experiment).weight_sources():
        yield 'It started from random weights, which need far more images and steps. Name weights in load_from.'
    known = set(map(normalize_name, settings.load_from_classes or ()))
    is_new = any(normalize_name(settings.scenario.classes[label]) not in known for label in labels)
    if is_new and experiment.config.model.get('frozen') == 'encoder':
        yield 'The encoder is frozen, and passes over classes that its weights lack. Set model.frozen=backbone.'


def _of_the_loss(folder: RunFolder) -> Iterator[str]:
    losses = []
    with suppress(OSError, ValueError):  # the config may log elsewhere
        lines = (folder.logs / 'vis_data' / 'scalars.json').read_text('utf-8').splitlines()
        losses = [entry['loss'] for entry in map(json.loads, lines) if 'loss' in entry]
    if len(losses) >= 4 and losses[-1] > 0.95 * losses[0]:
        yield (
            f'The loss did not fall: it went from {losses[0]:.3g} to {losses[-1]:.3g}. The learning rate may be far '
            'too high or too low. Change optim_wrapper.optimizer.lr.'
        )


def _of_the_data(
    experiment: Experiment, column: int, held_out: Sequence[Frame], labels: Sequence[int]
) -> Iterator[str]:
    classes = experiment.settings.scenario.classes
    train = _training_frames(experiment, column)
    counts = {classes[label]: _count(train, label) for label in labels} if train else {}
    if rare := [f'{name} ({count})' for name, count in counts.items() if count < _FEW_BOXES]:
        yield f'There are few training boxes of {listing(rare)}. Label {_FEW_BOXES} or more of each.'
    steps = entries(experiment.config.test_pipeline)
    scale = next((value for keys, value in steps if keys[-1] == 'scale' and isinstance(value, list | tuple)), None)
    sides = [side for frame in held_out for side in _sides(frame, labels, scale)]
    if sides and (side := np.median(sides)) < _SMALL_SIDE:
        yield f"The median object is only {side:.0f} pixels across in the model's input. Give a larger --size."


def _training_frames(experiment: Experiment, column: int) -> Sequence[Frame]:
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the run has said all that there is to say of these labels
    try:
        scenario = Scenario(experiment.settings.scenario)
        split = scenario.split(scenario.tasks[column], 'train')
    except InputError:  # a resumed run may no longer have them
        return ()
    finally:
        logging.disable(disabled)
    return split.frames if split else ()


def _count(frames: Sequence[Frame], label: int) -> int:
    return sum(int(((frame.labels == label) & ~frame.crowd).sum()) for frame in frames)


def _sides(frame: Frame, labels: Sequence[int], scale: Sequence[int] | None) -> np.ndarray:
    boxes = frame.boxes[np.isin(frame.labels, labels) & ~frame.crowd]
    factor = min(max(scale) / max(frame.size), min(scale) / min(frame.size)) if scale and frame.size else 1
    return factor * np.sqrt(boxes[:, 2:].prod(1))
