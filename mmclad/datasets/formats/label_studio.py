"""Reads Label Studio's JSON: the full export, JSON-MIN, and the files that it writes to a storage."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from mmclad.config.schema import normalize_name
from mmclad.datasets.formats.finder import ImageFinder, images_under
from mmclad.datasets.formats.label_studio_regions import Region, image_choices, regions_of
from mmclad.datasets.formats.records import Records, id_key, image_attributes, is_set
from mmclad.datasets.frames import FIRST_NAME, Frame, FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES, Header, read_header, turned
from mmclad.datasets.sizes import is_same_shape
from mmclad.errors import InputError
from mmclad.files import portable_path

_UPLOAD_PREFIX = re.compile(r'^[0-9a-f]{8}-')
_WARNINGS = dict(
    unlabelled='Left out {} tasks that nobody has annotated, or whose annotations were all cancelled.',
    several='{} tasks have several annotations. Each gives the one marked as ground truth, or else the newest.',
    skipped='Left out {} regions that have no class, or are not a rectangle, polygon or ellipse.',
    resized='{} images are not of the size at which they were labelled. Their boxes are scaled to fit.',
)
# A rectangle that ends past this many percent of its image was not drawn in Label Studio.
_LARGEST_PERCENTAGE = 105


def is_label_studio(content: Any) -> bool:
    """Whether parsed JSON is a list of Label Studio's tasks, or one task or annotation."""
    first = content[0] if isinstance(content, list) and content else content
    if not isinstance(first, dict) or 'images' in first:
        return False
    return isinstance(first.get('data'), dict) or {'result', 'task'} <= first.keys() or _is_minimal(first)


def _is_minimal(record: dict[str, Any]) -> bool:
    return 'annotation_id' in record or ('image' in record and 'name' not in record)


def _tasks(content: Any, path: Path) -> Iterable[dict[str, Any]]:
    """Each record of a file as a task of the full export."""
    for record in Records(content if isinstance(content, list) else [content], path, 'tasks').records:
        if isinstance(record.get('task'), dict):
            yield record['task'] | dict(annotations=[record])
        elif isinstance(record.get('data'), dict):
            yield record
        else:
            lists = [value for value in record.values() if isinstance(value, list)]
            results = [dict(value, value=value) for values in lists for value in values if isinstance(value, dict)]
            annotations = [record | dict(result=results)] if results or record.get('annotation_id') else []
            yield dict(data=record, annotations=annotations)


def label_studio_table(contents: Iterable[tuple[Path, Any]], finder: ImageFinder) -> FrameTable:
    """The annotated tasks of some files. If no task is annotated, the predictions stand in, and count as scored."""
    tasks: dict[str, tuple[Path, dict[str, Any]]] = {}
    annotations: dict[str, list[dict[str, Any]]] = defaultdict(list)
    predictions: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for path, content in contents:
        for task in _tasks(content, path):
            tasks.setdefault(name := _image_name(task, path), (path, task))
            annotations[name] += filter(_is_submitted, _with_results(task.get('annotations', task.get('completions'))))
            predictions[name] += _with_results(task.get('predictions'))
    is_predicted = not any(annotations.values())
    chosen = {name: found for name, found in (predictions if is_predicted else annotations).items() if found}
    counts = Counter(unlabelled=len(tasks) - len(chosen), several=sum(len(found) > 1 for found in chosen.values()))
    labels: dict[str, int] = {}
    frames, all_regions = [], []
    for number, (name, image) in enumerate(zip(chosen, _images(list(chosen), finder), strict=True), 1):
        (path, task), header = tasks[name], read_header(image)
        results = max(reversed(chosen[name]), key=_merit)['result']
        try:
            regions, size, skipped = regions_of(results, header.size if header else None)
        except ValueError as error:
            raise InputError(f'{path}: in a region of {name}, {error}.') from error
        frame = Frame(
            id=number,
            path=image,
            size=size,
            attributes=image_attributes(task['data'])
            | image_choices(results)
            | {FIRST_NAME: _UPLOAD_PREFIX.sub('', image.name)},
            boxes=np.array([region.box for region in regions], np.float64).reshape(-1, 4),
            labels=np.array([labels.setdefault(region.name, len(labels)) for region in regions], np.int64),
            crowd=np.zeros(len(regions), bool),
            is_measured=header is not None or size is None,
        )
        if header and size and size != header.size:
            frame = _on_image(frame, size, header, path)
            counts['resized'] += size != header.stored_size
        counts['skipped'] += skipped
        frames.append(frame)
        all_regions += regions
    if all_regions:
        _check_percentages(all_regions, path)
    warnings = [text.format(counts[kind]) for kind, text in _WARNINGS.items() if counts[kind]]
    return FrameTable(list(labels), range(1, len(labels) + 1), frames, len(all_regions) * is_predicted, warnings)


def _on_image(frame: Frame, size: tuple[int, int], header: Header, path: Path) -> Frame:
    """Percentages follow an image that was resized, but not one that was turned."""
    if size == header.stored_size:
        return turned(frame, header)
    if not is_same_shape(size, header.size) and is_same_shape(size, header.size[::-1]):
        raise InputError(
            '{} is {}x{}, but {} has it as {}x{}, so it was turned after labelling, or has lost its EXIF tag. Give the '
            'image that was labelled.'.format(frame.path, *header.size, path, *size)
        )
    return frame.scaled_to(header.size)


def _with_results(annotations: Any) -> list[dict[str, Any]]:
    """An export may give only the ids of predictions, which are of no use here."""
    listed = annotations if isinstance(annotations, list) else []
    return [item for item in listed if isinstance(item, dict) and isinstance(item.get('result'), list)]


def _is_submitted(annotation: dict[str, Any]) -> bool:
    return not (is_set(annotation.get('was_cancelled')) or is_set(annotation.get('skipped')))


def _merit(annotation: dict[str, Any]) -> tuple[bool, str]:
    return is_set(annotation.get('ground_truth')), str(
        annotation.get('updated_at') or annotation.get('created_at') or ''
    )


def _check_percentages(regions: Sequence[Region], path: Path) -> None:
    reach = np.array([region.reach for region in regions])
    if reach.max() <= 1.5 or np.median(reach) > _LARGEST_PERCENTAGE:
        raise InputError(
            f'The boxes in {path} seem to be in {"fractions of the image" if reach.max() <= 1.5 else "pixels"}. '
            "Label Studio's are percentages of the image's size, from 0 to 100. Convert them."
        )


def _image_name(task: dict[str, Any], path: Path) -> str:
    """The path within the address of a task's image, which is never fetched."""
    data = task['data'] if isinstance(task.get('data'), dict) else {}
    for key in sorted(data, key=lambda key: normalize_name(key) != 'image'):
        with suppress(ValueError):
            name = _path_in(data[key].strip()) if isinstance(data[key], str) else ''
            if portable_path(name).suffix.lower() in IMAGE_SUFFIXES:
                return name
    raise InputError(f'{path}: the data of task {id_key(task.get("id", "without id"))} names no image file.')


def _path_in(address: str) -> str:
    if '://' not in address and not address.startswith(('/data/', '/tasks/', '/storage-data/')):
        return address
    parts = urlsplit(address)
    query = parse_qs(parts.query.replace('+', '%2B'))
    if 'fileuri' in query:  # a cloud storage's address, passed through the server
        return _path_in(base64.urlsafe_b64decode(query['fileuri'][0]).decode())
    return (query.get('d') or query.get('filepath') or [unquote(parts.path)])[0]


def _images(names: Sequence[str], finder: ImageFinder) -> list[Path]:
    """An upload gets a random prefix and loses its spaces, while the user's copy keeps the first name."""
    images = finder(names)
    if not (
        uploads := [at for at, image in enumerate(images) if _UPLOAD_PREFIX.match(image.name) and not image.is_file()]
    ):
        return images
    originals = defaultdict(list)
    for image in images_under(finder.root):
        originals[re.sub(r'[^-\w.]', '', image.name.replace(' ', '_')).casefold()].append(image)
    for at in uploads:
        if found := originals[_UPLOAD_PREFIX.sub('', images[at].name).casefold()]:
            images[at] = finder.choose(found, images[at])
    return images
