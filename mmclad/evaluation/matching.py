"""Matches detections to ground truth by COCO's rules or Pascal VOC's, for all images at once.

The matches are kept per detection, which the per-class IoU rule and the bootstrap both need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mmclad.config.names import Interpolation
from mmclad.datasets.frames import BoxColumns, Frame
from mmclad.evaluation.detections import Detections

_PAIRS_AT_ONCE = 2**15  # few enough to stay in the processor's cache
MAX_DETECTIONS = 100  # per image and class, as in pycocotools

# The least and the greatest area of an object, in pixels. Both belong to the range.
AreaRange = tuple[float, float]


@dataclass(frozen=True)
class ClassMatches:
    """The detections of one class, best score first. ``hit`` and ``miss`` have a row for each IoU threshold."""

    images: np.ndarray
    scores: np.ndarray
    hit: np.ndarray
    miss: np.ndarray  # a detection on a crowd is neither a hit nor a miss
    objects: np.ndarray  # how many each image holds

    def of_images(self, is_chosen: np.ndarray) -> 'ClassMatches':
        """The matches as if the other images had no objects and no detections."""
        kept = np.flatnonzero(is_chosen[self.images])
        return ClassMatches(
            self.images[kept], self.scores[kept], self.hit[:, kept], self.miss[:, kept], self.objects * is_chosen
        )


class Assignment(NamedTuple):
    """For each IoU threshold: which detections are hits and misses, and which objects count and were found."""

    hit: np.ndarray
    miss: np.ndarray
    is_found: np.ndarray
    is_counted: np.ndarray  # the same at all thresholds, so it has one dimension


class Matcher:
    """Finds which detections overlap which objects once, and then matches them under any thresholds and sizes."""

    def __init__(
        self,
        frames: Sequence[Frame],
        detections: Detections,
        classes: int,
        least_iou: float,
        rules: Interpolation = 'coco',
    ) -> None:
        self._frames = frames
        self._classes = classes
        self.true_images, self.true_boxes, self.true_labels, self._crowd = BoxColumns.of(frames)
        # Equal scores rank by image id, as in pycocotools.
        id_ranks = np.argsort(
            sorted(range(len(frames)), key=lambda index: (isinstance(frames[index].id, str), frames[index].id))
        )
        by_image = _stable_order(id_ranks[detections.images])
        order = by_image[_stable_order(np.unique(-detections.scores[by_image], return_inverse=True)[1])]
        # A group is one class in one image, and a detection's rank is its place in its group.
        groups = (detections.images * classes + detections.labels)[order]
        by_group = _stable_order(groups)
        ranks = np.empty(len(order), np.int64)
        ranks[by_group] = _places_in_runs(groups[by_group])
        if not (is_kept := ranks < MAX_DETECTIONS).all():
            order = order[is_kept]
            groups = groups[is_kept]
            ranks = ranks[is_kept]
            by_group = _stable_order(groups)
        # Best score first.
        self.found = detections.only(order)
        self._ranks = ranks
        true_groups = self.true_images * classes + self.true_labels
        boxes = detections.boxes.take(order[by_group], axis=0)  # group by group, which suits the processor's cache
        pairs_of = _voc_pairs if rules == 'voc07' else partial(overlaps, crowd=self._crowd)
        detection, target, iou = pairs_of(boxes, groups[by_group], self.true_boxes, true_groups, least_iou)
        self._pairs = by_group[detection], target, iou

    def match(self, thresholds: np.ndarray, areas: AreaRange | None = None) -> list[ClassMatches]:
        """The matches of each class. ``thresholds`` has a column of IoU thresholds for each."""
        hit, miss, _, is_counted = self.assign(thresholds, areas)
        return self.by_class(self.found.labels, hit, miss, is_counted)

    def assign(self, thresholds: np.ndarray, areas: AreaRange | None = None) -> Assignment:
        """Each detection in turn takes the free object that it overlaps most, or failing that one that is ignored.

        Crowds are ignored, and with ``areas`` so are other objects, and detections of another size that take none.
        """
        detection, target, iou = self._pairs
        ranks = self._ranks
        crowd = self._crowd
        is_ignored = crowd
        can_miss = np.ones(len(ranks), bool)
        if areas:
            is_ignored = crowd | ~_within(np.concatenate([frame.areas for frame in self._frames]), areas)
            can_miss = _within(self.found.boxes[:, 2] * self.found.boxes[:, 3], areas)
        # All thresholds are matched at once, each in one bit of a number.
        bits = np.array([1 << row for row in range(len(thresholds))], np.min_scalar_type(2 ** len(thresholds) - 1))
        labels = self.found.labels[detection]
        close = np.zeros(len(iou), bits.dtype)
        for bit, class_thresholds in zip(bits, thresholds, strict=True):
            close |= bit * (iou >= class_thresholds[labels])
        matched, hit, taken = (np.zeros(size, bits.dtype) for size in (len(ranks), len(ranks), len(crowd)))
        for pairs in self._rounds(is_ignored):
            takers = detection[pairs]
            targets = target[pairs]
            won = close[pairs] & ~matched[takers] & ~taken[targets]
            matched[takers] |= won
            hit[takers] |= won * ~is_ignored[targets]
            taken[targets] |= won * ~crowd[targets]
        is_hit, is_matched, is_found = ((marks & bits[:, None]) != 0 for marks in (hit, matched, taken))
        return Assignment(is_hit, ~is_matched & can_miss, is_found, ~is_ignored)

    def _rounds(self, is_ignored: np.ndarray) -> list[np.ndarray]:
        """The pairs in turn: by the detection's rank, and then by its preference. Those of one round never compete."""
        detection, target, iou = self._pairs
        choices = _places_in_runs(detection)
        rivals = np.flatnonzero(np.bincount(detection)[detection] > 1)
        runs = rivals - choices[rivals]
        preferred = rivals[np.lexsort((-target[rivals], -iou[rivals], is_ignored[target[rivals]], runs))]
        choices[preferred] = choices[rivals]
        turns = self._ranks[detection] * (choices.max(initial=0) + 1) + choices
        order = _stable_order(turns)
        return np.split(order, np.flatnonzero(np.diff(turns[order])) + 1)

    def by_class(
        self, labels: np.ndarray, hit: np.ndarray, miss: np.ndarray, is_counted: np.ndarray
    ) -> list[ClassMatches]:
        """Sort the outcomes of the detections into classes by these labels."""
        groups = (self.true_images * self._classes + self.true_labels)[is_counted]
        objects = np.bincount(groups, minlength=len(self._frames) * self._classes).reshape(-1, self._classes)
        order = np.argsort(labels.astype(np.min_scalar_type(self._classes)), kind='stable')  # a radix sort
        per_class = np.split(order, np.bincount(labels, minlength=self._classes).cumsum()[:-1])
        images = self.found.images
        scores = self.found.scores
        return [
            ClassMatches(images[rows], scores[rows], hit.take(rows, axis=1), miss.take(rows, axis=1), objects[:, label])
            for label, rows in enumerate(per_class)
        ]


def match(
    frames: Sequence[Frame], detections: Detections, thresholds: np.ndarray, rules: Interpolation = 'coco'
) -> list[ClassMatches]:
    """Match each class's detections to its objects. ``thresholds`` has a column of IoU thresholds for each class."""
    return Matcher(frames, detections, thresholds.shape[1], thresholds.min(), rules).match(thresholds)


def best_scores(frames: Sequence[Frame], detections: Detections, least_iou: float = 0.5) -> np.ndarray:
    """For each of the frames' boxes in turn, the highest score of a detection of its class on it, or 0."""
    images, boxes, labels, _ = BoxColumns.of(frames)
    groups = detections.labels * len(frames) + detections.images
    scores = np.zeros(len(boxes))
    found, target, _ = overlaps(detections.boxes, groups, boxes, labels * len(frames) + images, least_iou)
    np.maximum.at(scores, target, detections.scores[found])
    return scores


def overlaps(
    boxes: np.ndarray,
    groups: np.ndarray,
    true_boxes: np.ndarray,
    true_groups: np.ndarray,
    least: float,
    crowd: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The detection, object and IoU of every pair in one group that overlaps by at least ``least``, by detection."""
    crowd = np.zeros(len(true_boxes), bool) if crowd is None else crowd
    by_group = np.argsort(true_groups, kind='stable')
    group_sizes = np.bincount(true_groups, minlength=groups.max(initial=0) + 1)
    first = (group_sizes.cumsum() - group_sizes)[groups]
    counts = group_sizes[groups]
    cuts = np.searchsorted(counts.cumsum(), np.arange(_PAIRS_AT_ONCE, counts.sum(), _PAIRS_AT_ONCE))
    lefts = boxes[:, 0].copy()
    true_lefts = true_boxes[by_group, 0]
    rights = lefts + boxes[:, 2]
    true_rights = true_lefts + true_boxes[by_group, 2]
    found = []
    for chunk in np.split(np.arange(len(groups)), cuts):
        sizes = counts[chunk]
        detection = np.repeat(chunk, sizes)
        target = np.arange(sizes.sum()) + np.repeat(first[chunk] - sizes.cumsum() + sizes, sizes)
        if least > 0:  # most pairs lie side by side, which is quicker to see than their IoU
            near = np.flatnonzero(
                (lefts[chunk].repeat(sizes) < true_rights[target]) & (rights[chunk].repeat(sizes) > true_lefts[target])
            )
            detection = detection[near]
            target = target[near]
        target = by_group[target]
        iou = _iou(boxes.take(detection, axis=0).T, true_boxes.take(target, axis=0).T, crowd[target])
        close = np.flatnonzero(iou >= least)
        found.append((detection[close], target[close], iou[close]))
    detection, target, iou = map(np.concatenate, zip(*found, strict=True))
    return detection, target, iou


def _voc_pairs(
    boxes: np.ndarray, groups: np.ndarray, true_boxes: np.ndarray, true_groups: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As ``overlaps``, for Pascal VOC. A box covers its last pixel, and a difficult object is no larger than its box.

    A detection has only the object that it overlaps most, even if that is taken.
    """
    pixel = np.array([0, 0, 1, 1])
    detection, target, iou = overlaps(boxes + pixel, groups, true_boxes + pixel, true_groups, least)
    order = np.lexsort((-iou, detection))
    best = order[_places_in_runs(detection[order]) == 0]
    return detection[best], target[best], iou[best]


def _iou(boxes: np.ndarray, true_boxes: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """The boxes are given as four rows, since numpy is slow along an axis of two."""
    x, y, width, height = boxes
    true_x, true_y, true_width, true_height = true_boxes
    across = np.minimum(x + width, true_x + true_width) - np.maximum(x, true_x)
    down = np.minimum(y + height, true_y + true_height) - np.maximum(y, true_y)
    shared = across.clip(0) * down.clip(0)
    area = width * height
    union = np.where(crowd, area, area + true_width * true_height - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable ``argsort`` of whole numbers from 0. With its index in each key, numpy's much quicker sort can do it."""
    shift = len(keys).bit_length()
    return np.sort(keys.astype(np.int64) << shift | np.arange(len(keys))) & (2**shift - 1)


def _places_in_runs(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones stand right before it."""
    indices = np.arange(len(values))
    return indices - np.maximum.accumulate(indices * (np.diff(values, prepend=-1) != 0))


def _within(values: np.ndarray, areas: AreaRange) -> np.ndarray:
    return (values >= areas[0]) & (values <= areas[1])
