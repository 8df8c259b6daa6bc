"""Chooses held-out images so that every class can be scored on them."""

from collections.abc import Collection, Sequence

import numpy as np

from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import hold_out

# With fewer images, or fewer boxes of a class, a score says little about other footage.
ENOUGH = 20


def box_counts(frames: Sequence[Frame], classes: int) -> np.ndarray:
    """The boxes of each class (columns) in each frame (rows). Crowds and ignored regions are not scored, or counted."""
    counts = [np.bincount(frame.labels[~frame.crowd], minlength=classes) for frame in frames]
    return np.array(counts, np.int64).reshape(len(frames), classes)


def spread(frames: Sequence[Frame], count: int) -> list[Frame]:
    """At most ``count`` frames, evenly through the footage, in an order of which any start is spread evenly too."""
    places = np.unique(np.linspace(0, len(frames) - 1, min(count, len(frames))).round().astype(int))
    golden = np.arange(len(places)) * (5**0.5 - 1) / 2 % 1
    return [frames[place] for place in places[golden.argsort().argsort()]]


def covering_sample(frames: Sequence[Frame], count: int, classes: int, beside: Sequence[Frame] = ()) -> list[Frame]:
    """At most ``count`` frames that cover the footage's classes, and are otherwise spread evenly through it."""
    return cover(list(dict.fromkeys([*spread(frames, count), *spread(frames, len(frames))])), count, classes, beside)


def cover(
    frames: Sequence[Frame], count: int, classes: int, beside: Sequence[Frame] = (), newest: Collection[Frame] = ()
) -> list[Frame]:
    """At most ``count`` of the frames, in their order: those that the classes need, and then the earliest.

    The class with the fewest boxes so far picks the next frame, and the rarer class wins a tie. A class picks until
    it is in ``ENOUGH`` images. The frames ``beside`` are in the set already, and take room from all but the picks.
    Where the classes allow it, the ``newest`` frames keep the share that they have among the earliest.
    """
    counts, held = box_counts(frames, classes), box_counts(beside, classes)
    boxes, images = held.sum(0), (held > 0).sum(0)
    has_class = counts > 0
    left, is_chosen = has_class.sum(0), np.zeros(len(frames), bool)
    room = max(count - len(beside), 0)
    if (images + has_class[:room].sum(0) >= np.minimum(images + left, ENOUGH)).all():
        return list(frames[:room])

    is_newest = np.array([frame in newest for frame in frames], int)
    places = np.bincount(is_newest[:room], minlength=2)  # what is left of the share of the older frames, and the newest
    for _ in range(count):
        if not len(short := np.flatnonzero((images < ENOUGH) & (left > 0))):
            break
        label = short[np.lexsort((left[short], boxes[short]))[0]]
        offered = np.flatnonzero(has_class[:, label] & ~is_chosen)
        # A frame counts first for the new classes that it brings, and last for the boxes that are still needed.
        new_classes = has_class[offered][:, boxes == 0].sum(1)
        needed_boxes = np.minimum(counts[offered], (ENOUGH - boxes).clip(0)).sum(1)
        best = offered[np.lexsort((-needed_boxes, places[is_newest[offered]] <= 0, -new_classes))[0]]
        is_chosen[best], places[is_newest[best]] = True, places[is_newest[best]] - 1
        boxes, images, left = boxes + counts[best], images + has_class[best], left - has_class[best]
    fillers = [np.flatnonzero(~is_chosen & (is_newest == age))[: max(free, 0)] for age, free in enumerate(places)]
    is_chosen[np.sort(np.concatenate(fillers))[: max(room - is_chosen.sum(), 0)]] = True
    return frames_where(frames, is_chosen)


def hold_out_each_class(
    train: Sequence[Frame], held: Sequence[Frame], fraction: float, classes: int
) -> tuple[list[Frame], list[Frame]]:
    """Hold out more frames for each class that got under half of its share, rare classes first.

    A class's share is ``fraction`` of the images that have it, up to ``ENOUGH``. Each class keeps a training image.
    """
    frames = [*train, *held]
    has_class, is_held = box_counts(frames, classes) > 0, np.arange(len(frames)) >= len(train)
    for label in has_class.sum(0).argsort(kind='stable'):
        share, got = min(round(fraction * has_class[:, label].sum()), ENOUGH), has_class[is_held, label].sum()
        if 2 * got < share:
            offered = frames_where(frames, has_class[:, label] & ~is_held)
            taken = set(hold_out(offered, (share - got) / len(offered))[1])
            widened = is_held | [frame in taken for frame in frames]
            if (has_class[~widened].any(0) == has_class[~is_held].any(0)).all():
                is_held = widened
    return frames_where(frames, ~is_held), frames_where(frames, is_held)


def frames_where(frames: Sequence[Frame], is_kept: np.ndarray) -> list[Frame]:
    """The frames that a mask picks."""
    return [frames[index] for index in np.flatnonzero(is_kept).tolist()]
