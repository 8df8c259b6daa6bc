"""Reads Label Studio's JSON: the full export, JSON-MIN, and the files that it writes to a storage."""

import base64
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.config.schema import as_list
from mmclad.datasets.formats.finder import ImageFinder, images_under
from mmclad.datasets.formats.records import Records, finite_array, id_key, image_attributes, is_set
from mmclad.datasets.formats.shapes import Box, brush_box, cos_sin, ellipse_box, polygon_box
from mmclad.datasets.frames import DONT_CARE, FIRST_NAME, Frame, FrameTable, Size
from mmclad.datasets.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Header, read_header, turned
from mmclad.datasets.sizes import LARGEST_FRACTION, is_same_shape
from mmclad.errors import InputError, listing
from mmclad.files import portable_path

# A result with one of these keys marks a place in the image.
_SHAPE_KEYS = ('x', 'points', 'rle', 'sequence', 'vertices', 'imageDataURL')
_UPLOAD_PREFIX = re.compile(r'^[0-9a-f]{8}-')
_WARNINGS = dict(
    unlabelled='Left out {} tasks that nobody has annotated, or whose annotations were all cancelled.',
    several='{} tasks have several annotations. Each gives the one marked as ground truth, or else the newest.',
    skipped='Left out {} regions that have no area, such as keypoints.',
    resized='{} images are not of the size at which they were labelled. Their boxes are scaled to fit.',
)
# A rectangle that ends past this many percent of its image was not drawn in Label Studio.
_LARGEST_PERCENTAGE = 105
_NAME_PARAMETERS = ('id', 'name', 'file', 'key', 'path', 'image')

# One of a task's images: its key in the data, and its place if that has a list.
_View = tuple[str, int | None]


def is_label_studio(content: Any) -> bool:
    """Whether parsed JSON is a list of Label Studio's tasks, or one task or annotation."""
    first = content[0] if isinstance(content, list) and content else content
    if not isinstance(first, dict) or 'images' in first:
        return False
    return isinstance(first.get('data'), dict) or {'result', 'task'} <= first.keys() or _is_minimal(first)


def label_studio_table(contents: Iterable[tuple[Path, Any]], finder: ImageFinder) -> FrameTable:
    """The annotated tasks of some files. If no task is annotated, the predictions stand in, and count as scored."""
    tasks: dict[str, tuple[Path, dict[str, Any]]] = {}
    annotations: dict[str, list[dict[str, Any]]] = defaultdict(list)
    predictions: dict[str, list[dict[str, Any]]] = defaultdict(list)
    listed = [(path, task) for path, content in contents for task in _tasks(content, path)]
    for path, name, task in _one_image_each(listed):
        tasks.setdefault(name, (path, task))
        annotations[name] += task['annotations']
        predictions[name] += task['predictions']
    is_predicted = not any(annotations.values())
    chosen = {name: found for name, found in (predictions if is_predicted else annotations).items() if found}
    counts = Counter(unlabelled=len(tasks) - len(chosen), several=sum(len(found) > 1 for found in chosen.values()))
    labels: dict[str, int] = {}
    frames = []
    all_regions = []
    for number, (name, image) in enumerate(zip(chosen, _images(list(chosen), finder), strict=True), 1):
        path, task = tasks[name]
        header = read_header(image)
        results = max(reversed(chosen[name]), key=_merit)['result']
        try:
            regions, size, skipped = _regions_of(results, header.size if header else None)
        except ValueError as error:
            raise InputError(f'{path}: in a region of {name}, {error}.') from error
        frame = Frame(
            id=number,
            path=image,
            size=size,
            attributes=image_attributes(task['data'])
            | _image_choices(results)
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
            lists = {key: values for key, values in record.items() if isinstance(values, list)}
            results = [
                dict(value, value=value, from_name=key)
                for key, values in lists.items()
                for value in values
                if isinstance(value, dict)
            ]
            annotations = [record | dict(result=results)] if results or record.get('annotation_id') else []
            yield dict(data=record, annotations=annotations)


def _one_image_each(tasks: Sequence[tuple[Path, dict[str, Any]]]) -> Iterator[tuple[Path, str, dict[str, Any]]]:
    """A task for each image, with its name and only its own results. A task may show several, as of two cameras."""
    found = [(path, task, _image_names(task, path), _answers(task)) for path, task in tasks]
    # An image on which nothing is ever drawn is only shown beside the others.
    drawn_on = {
        _view_of(result, names, path)
        for path, _, names, answers in found
        for answer in chain(*answers.values())
        for result in filter(_is_region, answer['result'])
    }
    addresses: dict[str, Any] = {}
    for path, task, names, answers in found:
        labelled = [view for view in names if any(key == view[0] for key, _ in drawn_on)]
        for view in labelled or list(names)[:1]:
            name = names[view]
            address = task['data'][view[0]]
            if not _is_image(name) and addresses.setdefault(name, address) != address:
                raise InputError(
                    f'{path}: the addresses {addresses[name]} and {address} do not tell their images apart by name. '
                    'Export the project as COCO with images.'
                )
            own = {
                kind: [answer | dict(result=_results_on(view, answer, names, path)) for answer in listed]
                for kind, listed in answers.items()
            }
            yield path, name, task | own


def _answers(task: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    annotations = _with_results(task.get('annotations', task.get('completions')))
    return dict(
        annotations=list(filter(_is_submitted, annotations)), predictions=_with_results(task.get('predictions'))
    )


def _with_results(annotations: Any) -> list[dict[str, Any]]:
    """An export may give only the ids of predictions, which are of no use here."""
    listed = annotations if isinstance(annotations, list) else []
    return [item for item in listed if isinstance(item, dict) and isinstance(item.get('result'), list)]


def _is_submitted(annotation: dict[str, Any]) -> bool:
    return not (is_set(annotation.get('was_cancelled')) or is_set(annotation.get('skipped')))


def _merit(annotation: dict[str, Any]) -> tuple[bool, str]:
    changed = annotation.get('updated_at') or annotation.get('created_at') or ''
    return is_set(annotation.get('ground_truth')), str(changed)


def _results_on(view: _View, answer: dict[str, Any], names: Mapping[_View, str], path: Path) -> list[Any]:
    return [result for result in answer['result'] if not _is_region(result) or _view_of(result, names, path) == view]


def _view_of(result: dict[str, Any], names: Mapping[_View, str], path: Path) -> _View:
    """The image that a region is on. It names a tag of the config, which is mostly called as the data's key."""
    if len(names) == 1:
        return next(iter(names))
    tag = _letters(result.get('to_name') or result.get('from_name') or 'image')
    views = [view for view in names if view[1] in (None, result.get('item_index') or 0)]
    same = [view for view in views if _letters(view[0]) == tag]
    alike = [view for view in views if _letters(view[0]) in tag or tag in _letters(view[0])]
    if len(fitting := same or alike or views) == 1:
        return fitting[0]
    if not result.get('to_name') and ('image', None) in fitting:  # JSON-MIN keeps only the name of the control
        return 'image', None
    raise InputError(
        f'{path}: a region is on "{result.get("to_name") or result.get("from_name")}", which could be any image of its '
        f'task: {listing(dict.fromkeys(key for key, _ in names))}. Give each Image tag the name of its key, '
        'and export as JSON.'
    )


def _letters(name: Any) -> str:
    return re.sub(r'[\W_]', '', normalize_name(name)).replace('image', 'img')


def _image_names(task: dict[str, Any], path: Path) -> dict[_View, str]:
    """The path within the address of each of a task's images, which are never fetched."""
    data = task['data'] if isinstance(task.get('data'), dict) else {}
    names: dict[_View, str] = {}
    addresses = set()
    for key in sorted(data, key=lambda key: normalize_name(key) != 'image'):
        for index, value in enumerate(data[key]) if isinstance(data[key], list) else [(None, data[key])]:
            with suppress(ValueError):
                if isinstance(value, str) and value.strip() and not value.startswith('data:'):
                    names[key, index] = _path_in(value.strip())
                    addresses.update([(key, index)] if _is_address(value.strip()) else [])
    subject = f'{path}: task {id_key(task.get("id", "without id"))}'
    if images := {view: name for view, name in names.items() if _is_image(name)}:
        return images
    if any(portable_path(name).suffix.lower() in VIDEO_SUFFIXES for name in names.values()):
        raise InputError(
            f'{subject} is a video. Label Studio counts its frames at a rate that the export does not give, so its '
            'tracks are not read. Label frames from mmclad select, or the video in CVAT.'
        )
    # An address need not end as a file does.
    called_so = {view: name for view, name in names.items() if 'img' in _letters(view[0])}
    linked = {view: name for view, name in names.items() if view in addresses}
    if images := {view: name for view, name in called_so.items() if view in linked} or linked or called_so:
        return images
    raise InputError(f'{subject} has no address of an image in its data. Export the project as COCO with images.')


def _is_image(name: str) -> bool:
    return portable_path(name).suffix.lower() in IMAGE_SUFFIXES


def _is_address(text: str) -> bool:
    return '://' in text or text.startswith(('/data/', '/tasks/', '/storage-data/'))


def _path_in(address: str) -> str:
    if not _is_address(address):
        return address
    parts = urlsplit(address)
    query = parse_qs(parts.query.replace('+', '%2B'))
    if 'fileuri' in query:  # a cloud storage's address, passed through the server
        return _path_in(base64.urlsafe_b64decode(query['fileuri'][0]).decode())
    if named := query.get('d') or query.get('filepath'):
        return named[0]
    name = unquote(parts.path)
    # A server may take the image as a parameter.
    given = [values[0] for key, values in query.items() if _is_image(values[0]) or key.lower() in _NAME_PARAMETERS]
    return given[0] if given and not _is_image(name) else name


def _images(names: Sequence[str], finder: ImageFinder) -> list[Path]:
    """An upload gets a random prefix and loses its spaces, while the user's copy keeps the first name."""
    images = finder(names)
    uploads = [at for at, image in enumerate(images) if _UPLOAD_PREFIX.match(image.name) and not image.is_file()]
    if not uploads:
        return images
    originals = defaultdict(list)
    for image in images_under(finder.root):
        originals[re.sub(r'[^-\w.]', '', image.name.replace(' ', '_')).casefold()].append(image)
    for at in uploads:
        if found := originals[_UPLOAD_PREFIX.sub('', images[at].name).casefold()]:
            images[at] = finder.choose(found, images[at])
    return images


class _Region(NamedTuple):
    """One object."""

    name: str
    box: Box  # in pixels, or in fractions where the image's size is unknown
    reach: float  # its furthest coordinate as written, which shows whether that is a percentage


def _regions_of(results: Sequence[Any], measured: Size | None) -> tuple[list[_Region], Size | None, int]:
    """The objects, the size of the image that they were drawn on, and how many regions give no object."""
    records = [result for result in results if isinstance(result, dict) and isinstance(result.get('value'), dict)]
    size = next(filter(None, map(_stated_size, records)), measured)
    shapes: list[dict[str, Any]] = []
    by_id: dict[str, dict[str, Any]] = {}
    for result in records:
        value = result['value']
        earlier = by_id.get(str(result.get('id'))) if result.get('id') else None
        # A shape and its class may be two results with one id, and the second may repeat the shape.
        if earlier is not None and all(
            earlier.get(key, value[key]) == value[key] for key in _SHAPE_KEYS if key in value
        ):
            earlier.update(value)
        else:
            shapes.append(by_id.setdefault(str(result.get('id')), {}) if earlier is None and result.get('id') else {})
            shapes[-1].update(value)
    regions = []
    skipped = 0
    for shape in filter(lambda shape: any(key in shape for key in _SHAPE_KEYS), shapes):
        names = [name for key, value in shape.items() if key.lower().endswith('labels') for name in as_list(value)]
        if found := _box(shape, size or (1, 1)):
            # A shape without a class marks some object, which must not be taught as background.
            regions += [_Region(name, *found) for name in dict.fromkeys(map(normalize_name, names or [DONT_CARE]))]
        else:
            skipped += 1
    return regions, size, skipped


def _is_region(result: Any) -> bool:
    """Whether a result marks a place in an image."""
    value = result.get('value') if isinstance(result, dict) else None
    return isinstance(value, dict) and any(key in value for key in _SHAPE_KEYS)


def _image_choices(results: Sequence[Any]) -> dict[str, Any]:
    """What was chosen for the whole image, such as its weather, by the name of the control."""
    return {
        normalize_name(result.get('from_name')): value['choices'][0]
        for result in results
        if isinstance(result, dict) and isinstance(value := result.get('value'), dict)
        if list(value) == ['choices'] and isinstance(value['choices'], list) and len(value['choices']) == 1
    }


def _stated_size(result: dict[str, Any]) -> Size | None:
    size = finite_array([result.get('original_width'), result.get('original_height')], (2,))
    # Label Studio writes 1 by 1 if the image had not loaded yet.
    return (round(size[0]), round(size[1])) if size is not None and size.min() > 1 else None


def _box(shape: dict[str, Any], size: Size) -> tuple[Box, float] | None:
    """A shape's box and reach. It is turned in pixels, since a percentage is longer along one axis than the other."""
    across = size[0] / 100
    down = size[1] / 100
    if 'rle' in shape:
        box = brush_box(shape['rle'], size[0])
        return box and (box, max((box[0] + box[2]) / across, (box[1] + box[3]) / down))
    if 'points' in shape:
        x, y, width, height = polygon_box(shape['points'])
        return (x * across, y * down, width * across, height * down), max(x + width, y + height)
    is_ellipse = 'radiusX' in shape
    if not is_ellipse and ('height' not in shape or 'x' not in shape):
        return None
    keys = ('x', 'y', 'radiusX', 'radiusY') if is_ellipse else ('x', 'y', 'width', 'height')
    try:
        x, y, width, height = written = [float(shape[key]) for key in keys]
    except (KeyError, TypeError, ValueError, OverflowError):
        written = [math.nan]
    if not math.isfinite(sum(written)):
        raise ValueError(f'{", ".join(keys)} must be numbers')
    cos, sin = cos_sin(shape['rotation']) if shape.get('rotation') else (1, 0)
    reach = max(x + width, y + height) if cos == 1 and not is_ellipse else max(written)
    x = x * across
    y = y * down
    width = width * across
    height = height * down
    if is_ellipse:  # x and y are its centre
        return ellipse_box(x, y, width, height, shape.get('rotation') or 0), reach
    # A rectangle turns clockwise about its top left corner. These are the steps along its two sides.
    top_x = width * cos
    top_y = width * sin
    side_x = -height * sin
    side_y = height * cos
    left = x + min(top_x, 0) + min(side_x, 0)
    top = y + min(top_y, 0) + min(side_y, 0)
    return (left, top, abs(top_x) + abs(side_x), abs(top_y) + abs(side_y)), reach


def _on_image(frame: Frame, size: Size, header: Header, path: Path) -> Frame:
    """Percentages follow an image that was resized, but not one that was turned."""
    if size == header.stored_size:
        return turned(frame, header)
    if not is_same_shape(size, header.size) and is_same_shape(size, header.size[::-1]):
        raise InputError(
            '{} is {}x{}, but {} has it as {}x{}, so it was turned after labelling, or has lost its EXIF tag. Give the '
            'image that was labelled.'.format(frame.path, *header.size, path, *size)
        )
    return frame.scaled_to(header.size)


def _check_percentages(regions: Sequence[_Region], path: Path) -> None:
    reach = np.array([region.reach for region in regions])
    are_fractions = reach.max() <= LARGEST_FRACTION
    if are_fractions or np.median(reach) > _LARGEST_PERCENTAGE:
        raise InputError(
            f'The boxes in {path} seem to be in {"fractions of the image" if are_fractions else "pixels"}. '
            "Label Studio's are percentages of the image's size, from 0 to 100. Convert them."
        )
