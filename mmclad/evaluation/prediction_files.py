"""Reads and scores any tool's predictions, whose names, ids and image sizes may differ from the ground truth's."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypedDict

import msgspec
import numpy as np

from mmclad.config.names import CHALLENGE_IOU, Interpolation, normalize_name
from mmclad.datasets.formats.coco import annotation_boxes, read_coco
from mmclad.datasets.formats.finder import path_parts
from mmclad.datasets.formats.pre_labels import check_labels
from mmclad.datasets.formats.records import Records, decode_json, id_key, image_size
from mmclad.datasets.frames import BoxColumns, Frame, FrameTable, Size
from mmclad.datasets.sizes import check_pixels, count_fractions, is_same_shape, is_same_size, without_copies
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections, id_positions
from mmclad.evaluation.matching import overlaps
from mmclad.evaluation.precision import score
from mmclad.files import first_bytes, portable_path, without_collection

logger = logging.getLogger(__name__)
_UNKNOWN = -1
_CLEARLY_BETTER = 1.1
_IMAGES_SAMPLED = 100
_BOXES_SAMPLED = 20
_FEWEST_HITS = 5
AMBIGUOUS_IDS = (
    '{} has only ids, which mean different things in the labels of these domains. List its "{}" with their names, '
    'or judge one domain at a time.'
)
_BY_ID = 'Correct the names, or to match by id, give only the list of predictions, without names.'


class _Listing(TypedDict, total=False):
    categories: Any


_CATEGORIES_ALONE = msgspec.json.Decoder(_Listing | list[msgspec.Raw])


@without_collection()
def score_files(
    truth: Path, predictions: Path, interpolation: Interpolation = 'coco', reviewed: bool = False
) -> dict[str, Any]:
    """Score a COCO file of predictions against one of labels, by every metric.

    With ``reviewed``, boxes of the ground truth that have a score count as labels.
    """
    table = _read_truth(truth, reviewed)
    table, detections = _one_class_a_name(table, read_predictions(predictions, table), truth)
    rules = SimpleNamespace(interpolation=interpolation, class_iou=CHALLENGE_IOU)
    return score(table.frames, detections, table.classes, rules)


def listed_classes(path: Path) -> list[str]:
    """The classes that a file of predictions says that its detector has. A bare list says none."""
    if first_bytes(path, 1) == b'[':
        return []
    content = decode_json(path, _CATEGORIES_ALONE.decode)
    listed = Records(content.get('categories') or [] if isinstance(content, dict) else [], path, 'categories')
    names = map(str, listed.column('name')) if 'name' in listed.keys else ()
    return list({normalize_name(name): name for name in names}.values())


@without_collection()
def read_predictions(path: Path, truth: FrameTable) -> Detections:
    """Read predictions on the frames of ``truth``. They are matched by name, and by id only where they have none."""
    content = decode_json(path)
    lists = content if isinstance(content, dict) else dict(annotations=content)
    records = Records(lists.get('annotations'), path, 'predictions')
    images, sizes = _images(records, lists.get('images'), truth, path)
    labels = _labels(records, lists, truth, path)
    detections = Detections(images, annotation_boxes(records), records.numbers('score'), labels)
    detections = _scaled(detections.only((images >= 0) & (labels >= 0)), sizes, truth.frames, path)
    _check_scale(detections, truth.frames, path)
    return detections


def _read_truth(path: Path, reviewed: bool) -> FrameTable:
    table = read_coco(path)
    if not table.is_labelled:
        raise InputError(f'{path} has no boxes, so there is nothing to score against.')
    doubts = check_pixels(BoxColumns.of(table.frames).boxes, path)
    for warning in check_labels(replace(table, doubts=doubts), path, reviewed):
        logger.warning('%s', warning)
    frames, copies = without_copies(table.frames)
    if copies:
        logger.warning('%s: Left out %d copies of boxes that an image has more than once.', path, copies)
    return replace(table, frames=frames)


def _one_class_a_name(table: FrameTable, detections: Detections, path: Path) -> tuple[FrameTable, Detections]:
    """Merge the categories of one name. Roboflow lists an unused one first, which a project may name as its class."""
    names = list(map(normalize_name, table.classes))
    if len(distinct := list(dict.fromkeys(names))) == len(names):
        return table, detections
    used = Counter(names[label] for label in np.unique(BoxColumns.of(table.frames).labels))
    if repeated := [name for name, count in used.items() if count > 1]:
        raise InputError(f'{path} has several categories called {listing(repeated)}. Merge or rename them.')
    labels = np.array(list(map(distinct.index, names)))
    firsts = list(map(names.index, distinct))
    merged = FrameTable(
        classes=[table.classes[label] for label in firsts],
        category_ids=[table.category_ids[label] for label in firsts],
        frames=[replace(frame, labels=labels[frame.labels]) for frame in table.frames],
    )
    return merged, replace(detections, labels=labels[detections.labels])


def _names(
    records: Records, listed: Any, path: Path, kind: str, key: str, inline_key: str
) -> tuple[list[str], np.ndarray] | None:
    """The names of the file's images or categories, and which of them each prediction has. None if it has none."""
    if isinstance(listed, list) and key in (entries := Records(listed, path, f'{kind} list')).keys:
        return list(map(str, entries.column(key))), records.references(
            f'{kind}_id', entries.positions(), f'those that {path.name} lists'
        )
    if inline_key not in records.keys:
        return None
    names, owners = np.unique(list(map(str, records.column(inline_key))), return_inverse=True)
    return names.tolist(), owners


def _labels(records: Records, lists: dict[str, Any], truth: FrameTable, path: Path) -> np.ndarray:
    if not (named := _names(records, lists.get('categories'), path, 'category', 'name', 'category_name')):
        return records.references('category_id', id_positions(truth)[1], 'the categories of the ground truth')
    names, owners = named
    known = {normalize_name(name): label for label, name in enumerate(truth.classes)}
    found = [known.get(normalize_name(name), _UNKNOWN) for name in names]
    unmatched = [name for name, label in known.items() if label not in found]
    for index in np.unique(owners).tolist() if unmatched else ():
        if found[index] == _UNKNOWN and (meant := _meant(names[index], unmatched)):
            logger.warning('The class "%s" of %s is scored as "%s".', names[index], path, meant)
            found[index] = known[meant]
    return _matched(found, names, owners, path, 'classes')


def _meant(name: str, known: Sequence[str]) -> str | None:
    from mmclad.datasets.class_graph import ClassGraph  # only now, since it loads pydantic

    return ClassGraph.load().meant(name, known)


def _images(records: Records, listed: Any, truth: FrameTable, path: Path) -> tuple[np.ndarray, dict[int, Size]]:
    """Each prediction's frame, and the size that the file states for a frame."""
    named = _names(records, listed, path, 'image', 'file_name', 'file_name')
    entries = Records(listed, path, 'image list').records if isinstance(listed, list) else []
    if named and any(frame.path.name for frame in truth.frames):
        names, owners = named
        found = _where_ids_agree(listed, truth.frames) or _frames_named(names, truth.frames, path)
        images = _matched(found, names, owners, path, 'images')
    else:
        positions = id_positions(truth)[0]
        if len(positions) < len(truth.frames):  # those of several files of labels
            raise InputError(AMBIGUOUS_IDS.format(path, 'images'))
        found = [positions.get(id_key(entry.get('id')), _UNKNOWN) for entry in entries]
        images = records.references('image_id', positions, 'the images of the ground truth')
    if not entries or len(entries) != len(found):
        return images, {}
    seen = {*found, *np.unique(images).tolist()}
    if absent := [frame.path for at, frame in enumerate(truth.frames) if at not in seen and not frame.crowd.all()]:
        raise InputError(
            f'{path} lacks {len(absent)} images of the ground truth, whose objects would count as missed: '
            f'{listing(absent, 3)}. Predict on them too, or take them out of the ground truth. If the detector found '
            'nothing there, list them in "images".'
        )
    sizes = {at: image_size(entry, f'an image in {path}') for at, entry in zip(found, entries, strict=True)}
    return images, {at: size for at, size in sizes.items() if size and at != _UNKNOWN}


def _matched(found: Sequence[int], names: Sequence[str], owners: np.ndarray, path: Path, kind: str) -> np.ndarray:
    """Each prediction's place in the ground truth, given that of each name."""
    if set(found) == {_UNKNOWN}:
        raise InputError(f'The ground truth has none of the {kind} of {path}: {listing(names, 5)}. {_BY_ID}')
    places = np.array(found, np.int64)[owners]
    if len(strays := owners[places == _UNKNOWN]):
        unknown = listing([names[at] for at in np.unique(strays)], 5)
        logger.warning('Left out %d predictions, as the ground truth lacks their %s: %s.', len(strays), kind, unknown)
    return places


def _where_ids_agree(listed: Any, frames: Sequence[Frame]) -> list[int]:
    """The frame of each listed image, if all have the same id and name in both files. Names may then repeat."""
    positions = {(id_key(frame.id), frame.path): index for index, frame in enumerate(frames)}
    images = listed if isinstance(listed, list) else []
    found = [
        positions.get((id_key(image.get('id')), portable_path(str(image.get('file_name')))), _UNKNOWN)
        for image in images
    ]
    return [] if _UNKNOWN in found else found


def _frames_named(names: Sequence[str], frames: Sequence[Frame], path: Path) -> list[int]:
    """The frame of each name. One path may be the end of the other, as tools start them from different folders."""
    whole = defaultdict(list)
    endings = defaultdict(list)
    for index, frame in enumerate(frames):
        whole[parts := path_parts(frame.path)].append(index)
        for start in range(1, len(parts)):
            endings[parts[start:]].append(index)
    found = []
    for name in names:
        parts = path_parts(image := portable_path(name))
        shorter = (whole.get(parts[start:]) for start in range(1, len(parts)))
        fitting = whole.get(parts) or endings.get(parts) or next(filter(None, shorter), [_UNKNOWN])
        if len(fitting) > 1 and len(fitting := [at for at in fitting if frames[at].path.name == image.name]) != 1:
            raise InputError(f'{path} names {name}, which fits several images of the ground truth. {_BY_ID}')
        found.append(fitting[0])
    if set(found) == {_UNKNOWN} and any(len(portable_path(name).parts) > 1 for name in names):  # the folders differ
        return _frames_named([portable_path(name).name for name in names], frames, path)
    if len(matched := [at for at in found if at != _UNKNOWN]) > len(set(matched)):
        raise InputError(f'Several images of {path} fit the same one of the ground truth. {_BY_ID}')
    return found


def _scaled(detections: Detections, sizes: Mapping[int, Size], frames: Sequence[Frame], path: Path) -> Detections:
    """Scale the predictions on images of another size, unless only the stated size is wrong. The overlaps tell."""
    groups = defaultdict(list)
    for at, stated in sizes.items():
        if (real := frames[at].size) and real != stated:
            groups[is_same_shape(stated, real)].append(at)
    for keeps_shape, places in groups.items():
        factors = np.ones((len(frames), 2))
        factors[places] = [np.divide(frames[at].size or 1, sizes[at]) for at in places]
        scaled = replace(detections, boxes=detections.boxes * np.tile(factors, 2)[detections.images])
        if np.array_equal(scaled.boxes, detections.boxes):  # nothing was found in those images
            continue
        as_written = _best_overlaps(detections, frames, places).sum()
        if_scaled = _best_overlaps(scaled, frames, places).sum()
        is_rounding = all(is_same_size(sizes[at], frames[at].size or sizes[at]) for at in places)
        if is_rounding or (keeps_shape and if_scaled > _CLEARLY_BETTER * as_written):
            logger.warning('Scaled the predictions on %d images that have another size in %s.', len(places), path)
            detections = scaled
        elif as_written > _CLEARLY_BETTER * if_scaled:
            logger.warning('%d images have another size in %s, but its boxes fit as they are.', len(places), path)
        else:
            raise InputError(
                f'{len(places)} images have another size in {path} than in the ground truth, and it is unclear how '
                f'their boxes map back: {listing((frames[at].path for at in places), 3)}. Give the boxes and sizes '
                'as they are on the labelled images.'
            )
    return detections


def _best_overlaps(detections: Detections, frames: Sequence[Frame], places: Sequence[int]) -> np.ndarray:
    """For each object in the frames at ``places``, its largest IoU of at least a half with any detection, or 0."""
    found = detections.only(np.isin(detections.images, places))
    owners, boxes, _, _ = BoxColumns.of([frames[at] for at in places])
    best = np.zeros(len(boxes))
    _, objects, iou = overlaps(found.boxes, found.images, boxes, np.take(places, owners), 0.5)
    np.maximum.at(best, objects, iou)
    return best


def _check_scale(detections: Detections, frames: Sequence[Frame], path: Path) -> None:
    """Refuse predictions that are in fractions, or were made for images of another size."""
    doubts = check_pixels(detections.boxes, path)
    # A detector may well put a few specks into the corner. They are false alarms like any other.
    if doubts and count_fractions(detections.boxes) > len(detections.boxes) / 100:
        raise InputError(f"{path}: {doubts[0]} Multiply them by their image's width and height.")
    if factors := _better_scale(detections, frames):
        raise InputError(
            f'The predictions in {path} seem to be made for images of another size: they fit the ground truth once x '
            f'is multiplied by {factors[0]:.2f} and y by {factors[1]:.2f}. Scale them back to the labelled images.'
        )


def _better_scale(detections: Detections, frames: Sequence[Frame]) -> tuple[float, float] | None:
    """Factors for x and y that make predictions fit which do not as they are. A bare list states no size to go by."""
    predicted: list[int] = np.flatnonzero(np.bincount(detections.images)).tolist()
    places = [at for at in predicted[:: len(predicted) // _IMAGES_SAMPLED + 1] if len(frames[at].boxes)]
    sample = detections.only(np.isin(detections.images, places))
    if not places or (hits := _best_overlaps(sample, frames, places) > 0).mean() > 0.5:
        return None
    # A prediction and its object differ by the same factors in their centres and in their sides.
    ratios = []
    for at in places:
        ours = _centred(sample.of_image(at).surest_first().xywh[:_BOXES_SAMPLED])
        theirs = _centred(frames[at].boxes[:_BOXES_SAMPLED])
        pairs = np.log(theirs[:, None] / ours).reshape(-1, 4)
        ratios.append(pairs[(np.abs(pairs[:, :2] - pairs[:, 2:]) < 0.2).all(axis=1), :2])
    if not len(logs := np.concatenate(ratios)):
        return None
    cells, counts = np.unique((logs / 0.05).round(), axis=0, return_counts=True)
    near = (np.abs(logs / 0.05 - cells[counts.argmax()]) <= 1).all(axis=1)
    factors = np.exp(np.median(logs[near], axis=0))
    scaled = _best_overlaps(replace(sample, boxes=sample.boxes * np.tile(factors, 2)), frames, places) > 0
    # Factors near 1 only mend a detector that is a little off.
    is_better = scaled.sum() >= max(_FEWEST_HITS, 2 * hits.sum(), len(hits) / 4) and np.abs(factors - 1).max() > 0.05
    return (factors[0], factors[1]) if is_better else None


def _centred(boxes: np.ndarray) -> np.ndarray:
    """Boxes as their centres and sides, all above 0."""
    return np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]).clip(1e-3)
