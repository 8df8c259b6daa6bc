#!/usr/bin/env python
"""Simulates reviews of two models, with true labels answering, and sets them against labelling whole frames."""

import csv
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmclad.datasets.frames import BoxColumns, Frame
from mmclad.datasets.video import Still
from mmclad.deploy.diff import shipped_cuts
from mmclad.deploy.labels import Labels
from mmclad.deploy.models import shared_labels
from mmclad.deploy.run import open_model
from mmclad.deploy.testing import given_split, predict_splits
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import match, overlaps
from mmclad.gate.disagreements import SAME_BOX, Disagreements
from mmclad.gate.review import Review, Sampling, draw, estimate

DRAWS = 500
LABELLED_FRAMES = 50


def true_changes(frames: Sequence[Frame], kept: Sequence[Detections], classes: int) -> np.ndarray:
    """By COCO's matching: the change in objects found, and in false alarms (rows), in each frame."""
    counts = np.zeros((2, 2, len(frames)), int)
    for model, found in enumerate(kept):
        for matches in match(frames, found, np.full((1, classes), SAME_BOX)):
            np.add.at(counts[model, 0], matches.images, matches.hit[0])
            np.add.at(counts[model, 1], matches.images, matches.miss[0])
    return counts[1] - counts[0]


def true_answers(frames: Sequence[Frame], boxes: Detections) -> np.ndarray:
    """Whether each box lies on an object of its class. Like a person, this sees one box at a time."""
    images, objects, labels, _ = BoxColumns.of(frames)
    groups = boxes.labels * len(frames) + boxes.images
    rows, _, _ = overlaps(boxes.boxes, groups, objects, labels * len(frames) + images, SAME_BOX)
    return np.isin(np.arange(boxes.size), rows)


def review(disagreements: Disagreements, truth: np.ndarray, questions: int, wrong: float, seed: int) -> Review:
    """One review, in which that share of the answers is wrong."""
    drawn = draw(disagreements, questions, seed)
    ids = {row: str(row) for part in drawn for row in part.rows.tolist()}
    strata = [part.as_stratum(ids) for part in drawn]
    given = truth ^ (np.random.default_rng([seed, 1]).random(len(truth)) < wrong)
    sampling = Sampling.of(disagreements, strata, ('old', 'new'), frames=0, old_boxes=0)
    return estimate(sampling, {id_: bool(given[row]) for row, id_ in ids.items()}, 0)


def labelling_error(changes: np.ndarray, frames: int) -> float:
    """The standard error of the total change, from so many frames that are drawn without replacement."""
    return len(changes) * changes.std(ddof=1) * np.sqrt(1 / frames - 1 / len(changes))


def main() -> None:
    """Print a row of CSV for right answers, and one for some wrong ones."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('old')
    parser.add_argument('new')
    parser.add_argument('data', help='labelled images that neither model trained on')
    parser.add_argument('--questions', type=int, default=100)
    arguments = parser.parse_args()
    models = [open_model(name) for name in (arguments.old, arguments.new)]
    classes = len(models[0].classes)
    labels = shared_labels(models[0].classes, models[1].classes)
    split = given_split(models[0], Labels(arguments.data, 'data'))[1]
    found = []
    cuts = []
    for model, own in zip(models, labels, strict=True):
        found.append(predict_splits(model, [split])[0].found.relabelled(own))
        cuts.append(shipped_cuts(model, own, classes, None))
    changes = true_changes(split.frames, [part.above(cut) for part, cut in zip(found, cuts, strict=True)], classes)
    disagreements = Disagreements.of([Still(frame.path.name, frame.path) for frame in split.frames], found, cuts)
    truth = true_answers(split.frames, disagreements.boxes)
    writer = csv.writer(sys.stdout, lineterminator='\n')
    for wrong in (0, 0.1):
        reviews = [review(disagreements, truth, arguments.questions, wrong, seed) for seed in range(DRAWS)]
        row: dict[str, object] = dict(old=Path(arguments.old).name, new=Path(arguments.new).name, wrong=f'{wrong:.0%}')
        row |= dict(frames=len(split.frames), disagreements=len(truth))
        for measure, by_frame in zip(('found', 'false_alarms'), changes, strict=True):
            estimates = [getattr(each, measure) for each in reviews]
            errors = np.array([change.difference for change in estimates]) - by_frame.sum()
            held = np.mean([change.low <= by_frame.sum() <= change.high for change in estimates])
            row[measure] = f'{by_frame.sum():+d}'
            row[f'{measure}_bias'] = f'{errors.mean():+.0f}'
            row[f'{measure}_error'] = f'{np.sqrt(np.mean(errors**2)):.0f}'
            row[f'{measure}_error_of_frames'] = f'{labelling_error(by_frame, LABELLED_FRAMES):.0f}'
            row[f'{measure}_held'] = f'{held:.0%}'
        if not wrong:
            writer.writerow(row)
        writer.writerow(row.values())


if __name__ == '__main__':
    main()
