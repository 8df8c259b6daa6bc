"""Fits boxes to their images, or refuses them.

Labels may be made for another size or state a wrong one, and a box may stick out of its image or stand twice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mmclad.datasets.frames import BoxColumns, Frame, FrameTable, Size, relabelled_rows
from mmclad.datasets.images import Header, read_header, turned
from mmclad.errors import InputError, listing

DrawnOn = Literal['stated', 'real']

# No number of a box in fractions is larger, even if the box sticks out of its image.
LARGEST_FRACTION = 1.5
# Sizes and shapes that differ by this share, or by one pixel, count as the same.
_ROUNDING_SHARE = 0.01
# Exporters round coordinates, so a box may end this many pixels outside its frame and still be right.
_ROUNDING_PIXELS = 0.05
# So many boxes do not all keep to one side of their images by chance.
_TELLING_BOXES = 8
# Fewer misplaced boxes than this are slips of the hand, whatever their share.
_FEWEST_MISPLACED = 5
_BOXES_SAMPLED = 5000
_FRAMES_AT_ONCE = 512


class _Mismatch(NamedTuple):
    """A frame whose labels state another size than its image has."""

    place: int
    frame: Frame
    stated: Size
    header: Header


def fitted(table: FrameTable, path: Path) -> FrameTable:
    """The table with each frame in the size at which its image is displayed, and with doubts about where boxes lie."""
    # The boxes of a frame that is measured already were fractions or percentages by right.
    doubts = check_pixels(BoxColumns.of([frame for frame in table.frames if not frame.is_measured]).boxes, path)
    frames = list(table.frames)
    unturned: list[_Mismatch] = []
    resized: list[_Mismatch] = []
    for place, frame in enumerate(frames):
        if frame.is_measured or not (header := read_header(frame.path)):
            continue
        if frame.size and frame.size != header.size and len(frame.boxes):
            kind = unturned if frame.size == header.stored_size else resized
            kind.append(_Mismatch(place, frame, frame.size, header))
        frames[place] = frame.of_size(header.size)

    # Labels that state the size before the EXIF turn were drawn before it, unless their boxes show otherwise.
    if unturned and _drawn_on(unturned) != 'real':
        for item in unturned:
            frames[item.place] = turned(item.frame, item.header)
    verdicts = _verdicts(resized, path)
    for item in verdicts['stated']:
        frames[item.place] = item.frame.scaled_to(item.header.size)

    warnings = list(table.warnings)
    if scaled := verdicts['stated']:
        warnings.append(
            f'Scaled the boxes of {len(scaled)} images that were resized after labelling: {_named(scaled)}.'
        )
    if kept := verdicts['real']:
        warnings.append(f'{len(kept)} images have a wrong size in the labels, but their boxes fit: {_named(kept)}.')
    return replace(table, frames=frames, warnings=warnings, doubts=[*table.doubts, *doubts, *_misplaced(frames)])


def repaired(frames: Sequence[Frame], new_labels: np.ndarray, classes: int, repairs: Counter[str]) -> list[Frame]:
    """Relabel the frames as ``relabel`` does, and keep what each box covers of its frame. Counts what it repairs."""
    parts = (frames[start : start + _FRAMES_AT_ONCE] for start in range(0, len(frames), _FRAMES_AT_ONCE))
    return [frame for part in parts for frame in _repaired(part, new_labels, classes, repairs)]


def without_copies(frames: Sequence[Frame]) -> tuple[list[Frame], int]:
    """The frames with each box once, and how many copies are gone."""
    columns = BoxColumns.of(frames)
    is_copy = _are_copies(*columns)
    kept = list(frames)
    for owner in np.unique(columns.owners[is_copy]).tolist():
        start, end = columns.owners.searchsorted([owner, owner + 1])
        kept[owner] = frames[owner].only(~is_copy[start:end])
    return kept, int(is_copy.sum())


def check_pixels(boxes: np.ndarray, path: Path) -> list[str]:
    """Refuse boxes that are all in fractions of their image, and give a doubt if some are."""
    if not (fractions := count_fractions(boxes)):
        return []
    if np.abs(boxes).max() <= LARGEST_FRACTION:
        raise InputError(
            f"The boxes in {path} are in fractions of the image's size, and this format has them in pixels. "
            "Multiply them by each image's width and height."
        )
    return [f"{fractions} boxes lie within their image's first pixel, so they seem to be in fractions, not in pixels."]


def count_fractions(boxes: np.ndarray) -> int:
    """How many boxes lie within their image's first pixel, and are not in whole numbers."""
    tiny = boxes[boxes[:, 2] <= LARGEST_FRACTION]
    tiny = tiny[(np.abs(tiny) <= LARGEST_FRACTION).all(axis=1)]
    return int((tiny % 1).any(axis=1).sum())


def is_same_size(first: Size, second: Size) -> bool:
    """Whether two sizes differ by rounding alone."""
    return all(abs(ours - theirs) <= max(1, _ROUNDING_SHARE * ours) for ours, theirs in zip(first, second, strict=True))


def is_same_shape(first: Size, second: Size) -> bool:
    """Whether one size is the other one, scaled."""
    smaller, larger = sorted((first, second))
    scale = max(smaller) / max(larger)
    return is_same_size(smaller, (round(scale * larger[0]), round(scale * larger[1])))


def _verdicts(resized: Sequence[_Mismatch], path: Path) -> dict[DrawnOn, list[_Mismatch]]:
    """Sort frames by the size that their boxes were drawn on. Those of the same two sizes are judged together."""
    groups = defaultdict(list)
    for item in resized:
        groups[item.stated, item.header.size].append(item)
    overall = _drawn_on(resized) if resized else None
    verdicts: dict[DrawnOn, list[_Mismatch]] = dict(stated=[], real=[])
    unclear = []
    reshaped = []
    for (stated, real), group in groups.items():
        verdict = 'stated' if is_same_size(stated, real) else _drawn_on(group) or overall
        is_thin = sum(len(item.frame.boxes) for item in group) < _TELLING_BOXES and not is_same_size(stated, real)
        if verdict is None or (is_thin and overall not in (None, verdict)):
            unclear += group
        elif verdict == 'stated' and not (is_same_shape(stated, real) or is_same_size(stated, real)):
            reshaped += group
        else:
            verdicts[verdict] += group
    if reshaped:
        raise InputError(
            f'{path} was made for images of another size and shape than {len(reshaped)} of these have: '
            f'{_named(reshaped)}. They may have been cropped, padded, turned or stretched, and each moves the boxes '
            'differently. Give the images that were labelled, or change the boxes and sizes as the images were changed.'
        )
    if unclear:
        raise InputError(
            f'{len(unclear)} images are not of the size that {path} gives: {_named(unclear)}. Their boxes do not show '
            'which size they were drawn on. If the images were resized, give those that were labelled. If only the '
            'stated size is wrong, correct it.'
        )
    return verdicts


def _drawn_on(items: Sequence[_Mismatch]) -> DrawnOn | None:
    """The size that the boxes were drawn on, if they rule out just one of the two."""
    owners, boxes, _, _ = BoxColumns.of([item.frame for item in items])
    stated = np.array([item.stated for item in items])[owners]
    real = np.array([item.header.size for item in items])[owners]
    rows = np.unique(np.hstack([boxes, stated, real]), axis=0)  # a parked car counts once
    boxes, stated, real = np.hsplit(rows, [4, 6])
    if_stated = _reach_beyond(boxes, stated, real)
    if_real = _reach_beyond(boxes, real, stated)
    is_stated = if_stated is True or if_real is False
    is_real = if_real is True or if_stated is False
    if is_stated == is_real:
        return None
    return 'stated' if is_stated else 'real'


def _reach_beyond(boxes: np.ndarray, sizes: np.ndarray, others: np.ndarray) -> bool | None:
    """Whether boxes lie in the part of ``sizes`` that ``others`` lack, as they would if drawn on it. None if unclear.

    Objects are about as common on the right as on the left, so the mirrored boxes say how many to expect there.
    """
    mirrored = boxes.copy()
    mirrored[:, 0] = sizes[:, 0] - boxes[:, 0] - boxes[:, 2]
    fits = _share_inside(boxes, sizes) > 0.5
    found = np.count_nonzero(fits & (_share_inside(boxes, others) < 0.5))
    expected = np.count_nonzero(fits & (_share_inside(mirrored, others) < 0.5))
    if found > expected / 4:
        return True
    # A few boxes stick out of any image, where they cover an object's hidden part.
    return False if expected >= _TELLING_BOXES and found <= expected / 16 else None


def _share_inside(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How much of each box lies within an image of its size. A box without an area has nothing there."""
    x, y, width, height = boxes.T
    across = np.minimum(x + width, sizes[:, 0]) - np.maximum(x, 0)
    down = np.minimum(y + height, sizes[:, 1]) - np.maximum(y, 0)
    inside = across.clip(0) * down.clip(0)
    return np.divide(inside, width * height, out=np.zeros(len(boxes)), where=inside > 0)


def _misplaced(frames: Sequence[Frame]) -> list[str]:
    """Signs that boxes were made for another size, or in another form, although no stated size says so."""
    frames = [frame for frame in frames if frame.size and len(frame.boxes)]
    if not frames:
        return []
    owners, boxes, _, _ = BoxColumns.of(frames)
    sizes = np.array([frame.size for frame in frames], float)[owners]
    inside = _share_inside(boxes, sizes)
    # The most of a box that is inside, the share of such boxes that sound labels never reach, and how it is said.
    for most, share, words in ((0, 0.05, 'are empty or lie'), (0.5, 0.1, 'lie mostly'), (0.9, 0.35, 'lie partly')):
        count = np.count_nonzero(inside <= most)
        if count >= _FEWEST_MISPLACED and count > share * len(boxes):
            return [
                f'{count} of its {len(boxes)} boxes {words} outside their image. The images seem to have been shrunk '
                'or cropped, or the boxes are in another form, such as corners for a width and height.'
            ]
    right = ((boxes[:, 0] + boxes[:, 2]) / sizes[:, 0]).max()
    bottom = ((boxes[:, 1] + boxes[:, 3]) / sizes[:, 1]).max()
    if (reach := max(right, bottom)) > 0.85:
        return []
    # As above, the boxes at the left edge say how many the empty right edge should have.
    at_left = boxes[(boxes[:, 0] + boxes[:, 2] / 2) / sizes[:, 0] < 1 - right]
    if len(np.unique(at_left[:: len(at_left) // _BOXES_SAMPLED + 1], axis=0)) < (10 if reach <= 0.5 else 20):
        return []
    return [
        f'All its {len(boxes)} boxes lie in the top left of their image, within {right:.0%} of the width and '
        f'{bottom:.0%} of the height. The images seem to have been enlarged, or the boxes are percentages.'
    ]


def _named(items: Sequence[_Mismatch]) -> str:
    texts = ('{} is {}x{}, but is labelled as {}x{}'.format(i.frame.path, *i.header.size, *i.stated) for i in items)
    return listing(texts, 3)


def _repaired(frames: Sequence[Frame], new_labels: np.ndarray, classes: int, repairs: Counter[str]) -> Iterator[Frame]:
    columns = BoxColumns.of(frames)
    rows, labels, crowd = relabelled_rows(new_labels[columns.labels], columns.crowd, classes)
    owners = columns.owners[rows]
    sizes = np.array([frame.size or (np.inf, np.inf) for frame in frames], float)
    boxes, has_area = _clipped(columns.boxes.take(rows, axis=0), sizes.take(owners, axis=0), repairs)
    is_copy = has_area & _are_copies(owners, boxes, labels, crowd)
    if copies := np.count_nonzero(is_copy & ~crowd):
        repairs['copies'] += int(copies)

    kept = np.flatnonzero(has_area & ~is_copy)
    kept = kept[owners[kept].argsort(kind='stable')]
    boxes = boxes.take(kept, axis=0)
    labels = labels[kept]
    crowd = crowd[kept]
    has_areas = any(frame.stated_areas is not None for frame in frames)
    areas = np.concatenate([frame.areas for frame in frames])[rows[kept]] if has_areas else np.empty(0)
    bounds = owners[kept].searchsorted(np.arange(len(frames) + 1)).tolist()
    for frame, own in zip(frames, starmap(slice, pairwise(bounds)), strict=True):
        yield Frame(
            frame.id,
            frame.path,
            frame.size,
            frame.attributes,
            boxes[own],
            labels[own],
            crowd[own],
            frame.tracks,
            frame.is_measured,
            None if frame.stated_areas is None else areas[own],
            frame.is_model_labelled,
        )


def _clipped(boxes: np.ndarray, sizes: np.ndarray, repairs: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes within frames of these sizes, and which of them have any area left."""
    # Numpy is slow along an axis of four.
    rows = boxes.T.copy()
    limits = np.tile(sizes.T, (2, 1))
    corners = np.vstack([rows[:2], rows[:2] + rows[2:]])
    inside = np.minimum(np.maximum(corners, 0), limits)
    sides = inside[2:] - inside[:2]
    has_area = (sides > 0).all(axis=0)
    sticks_out = has_area & (np.abs(inside - corners) > _ROUNDING_PIXELS).any(axis=0)
    repairs.update(clipped=int(sticks_out.sum()), dropped=int((~has_area).sum()))
    boxes[sticks_out] = np.vstack([inside[:2, sticks_out], sides[:, sticks_out]]).T
    return boxes, has_area


def _are_copies(owners: np.ndarray, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Which rows repeat an earlier one of their frame. No detector could find both, so one would count as missed."""
    # Sorting whole rows is slow. So only those are compared that share this mix of their numbers with another.
    mixed = owners + boxes @ np.array([0.618, 0.414, 0.732, 0.236])
    order = mixed.argsort()
    ties = np.flatnonzero(np.diff(mixed[order]) < 1e-7)
    rows = np.union1d(order[ties], order[ties + 1])
    _, firsts = np.unique(np.c_[owners[rows], boxes[rows], labels[rows], crowd[rows]], axis=0, return_index=True)
    is_copy = np.zeros(len(owners), bool)
    is_copy[np.delete(rows, firsts)] = True
    return is_copy
