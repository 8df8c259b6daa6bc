"""Reads CVAT's own XML: that for images, and that for video, whose tracks follow an object through its frames."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from mmclad.config.names import SplitName, normalize_name
from mmclad.datasets.formats.coco import CROWD_ATTRIBUTES
from mmclad.datasets.formats.finder import ImageFinder
from mmclad.datasets.formats.label_set import LabelSet, Reading, splits_named
from mmclad.datasets.formats.records import finite_array, image_size, is_detector_score, is_set
from mmclad.datasets.formats.shapes import Box, corner_box, ellipse_box, polygon_box, turned_box
from mmclad.datasets.formats.voc import parse_xml, root_tag
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.errors import InputError

_OUTLINES = ('box', 'polygon', 'ellipse', 'mask', 'cuboid')
_CORNERS = ('tl', 'bl', 'tr', 'br')
_MOST_FRAMES = 10**7


class _Object(NamedTuple):
    """One shape in one frame."""

    name: str
    box: Box
    is_crowd: bool
    is_scored: bool
    is_automatic: bool  # a model drew it, and nobody has moved it since
    track: str | None


@dataclass
class _Image:
    """An image or a frame of a video, as the file names it."""

    name: str
    size: tuple[int, int] | None
    attributes: dict[str, Any]
    objects: list[_Object] = field(default_factory=list)


def is_cvat(file: Path) -> bool:
    """Whether an XML file starts as CVAT's do."""
    return root_tag(file) == 'annotations'


def cvat_sets(file: Path, split: SplitName | None) -> list[LabelSet]:
    """A set for each split among a project's subsets. The export of a task or job has one, of the given split."""
    root = parse_xml(file)
    subsets = [element.get('subset', '') for element in root if element.tag in ('image', 'track')]
    groups = defaultdict(set)
    for subset, named in splits_named(subsets or ['']).items():
        groups[named or split].add(subset)
    return [LabelSet(file, named, partial(_read, file, wanted)) for named, wanted in groups.items()]


def _read(file: Path, subsets: set[str], finder: ImageFinder) -> Reading:
    root = parse_xml(file)
    skipped: Counter[str] = Counter()
    try:
        images = [_image(item, skipped) for item in root.iterfind('image') if item.get('subset', '') in subsets]
        tracks = [track for track in root.iterfind('track') if track.get('subset', '') in subsets]
        images += _video_frames(root, tracks, skipped) if tracks else ()
    except ValueError as error:
        raise InputError(f'{file} is not as CVAT writes it: {error}. Export it again.') from error
    listed = [normalize_name(name.text) for name in root.iterfind('meta/*/labels/label/name') if name.text]
    objects = [item for image in images for item in image.objects]
    classes = list(dict.fromkeys([*listed, *(item.name for item in objects)]))
    paths = finder([image.name for image in images])
    frames = [
        Frame(
            id=number,
            path=path,
            size=image.size,
            attributes=image.attributes,
            boxes=np.array([item.box for item in image.objects], np.float64).reshape(-1, 4),
            labels=np.array([classes.index(item.name) for item in image.objects], np.int64),
            crowd=np.array([item.is_crowd for item in image.objects], bool),
            tracks=tuple(item.track for item in image.objects if item.track is not None),
        )
        for number, (image, path) in enumerate(zip(images, paths, strict=True), 1)
    ]
    # A person who reviews a model's boxes leaves the right ones as they are, but hardly all of them.
    is_unreviewed = all(item.is_automatic for item in objects)
    scored = sum(item.is_scored or is_unreviewed for item in objects)
    warnings = [f'Left out {count} shapes of the kind "{kind}", which has no area.' for kind, count in skipped.items()]
    return FrameTable(classes, range(1, len(classes) + 1), frames, scored, warnings), [file]


def _image(element: Element, skipped: Counter[str]) -> _Image:
    if not (name := element.get('name')):
        raise ValueError('an <image> has no name')
    subset = element.get('subset')
    image = _Image(f'{subset}/{name}' if subset else name, image_size(element, name), dict(file_name=name))
    image.attributes |= dict(subset=subset) if subset else {}
    for shape in element:
        if shape.tag == 'tag':
            image.attributes |= {normalize_name(shape.get('label')): True, **_attributes(shape)}
        elif shape.tag in _OUTLINES:
            image.objects.append(_object(shape, shape, _attributes(shape).get('track_id')))
        else:
            skipped[shape.tag] += 1
    return image


def _video_frames(root: Element, tracks: Sequence[Element], skipped: Counter[str]) -> Iterator[_Image]:
    """Every frame of the tasks that have tracks. A project numbers on from one task of a subset to the next."""
    by_task = defaultdict(list)
    for track in tracks:
        by_task[track.get('task_id')].append(track)
    project = root.findall('meta/project/tasks/task')
    only = next((task for task in root.iterfind('meta/*') if task.tag in ('task', 'job')), Element('task'))
    offsets: Counter[str] = Counter()
    for task in project or [only]:
        own = by_task.pop(task.findtext('id'), []) if project else tracks
        subset = task.findtext('subset') or 'default'
        offset = offsets[subset]
        numbers = _frame_numbers(task, own)
        offsets[subset] += numbers.start + numbers.step * len(numbers)
        stated = next((size for place in (task, root) for size in place.iter('original_size')), Element('size'))
        size = image_size({side.tag: side.text for side in stated}, 'its video')
        clip = dict(sequence=task.findtext('name') or task.findtext('id') or '')
        clip |= dict(video=source) if (source := task.findtext('source')) else {}
        folder = f'{subset}/' if project else ''
        frames = {
            number + offset: _Image(f'{folder}frame_{number + offset:06}.png', size, dict(clip, frame=number))
            for number in (numbers if own else ())
        }
        for track in own:
            for number, item in _track_objects(track, numbers.step, skipped):
                if number not in frames:
                    raise ValueError(f'track {track.get("id")} has the frame {number}, which its task lacks')
                frames[number].objects.append(item)
        yield from frames.values()
    if project and by_task:
        raise ValueError(f'a track is of task {next(iter(by_task))}, which its project lacks')


def _frame_numbers(task: Element, tracks: Sequence[Element]) -> range:
    """The frames of its video that a task or job shows. Those that tracks name stand in where it does not say."""
    named = [int(shape.get('frame', '')) for track in tracks for shape in track if shape.tag != 'attribute']
    start = int(task.findtext('start_frame') or 0)
    stop = int(task.findtext('stop_frame') or max(named, default=0))
    step = int((task.findtext('frame_filter') or '').strip().removeprefix('step=') or 1)
    if not 0 <= start <= stop < _MOST_FRAMES or step < 1:
        raise ValueError(f'a task has the frames {start} to {stop} in steps of {step}')
    return range(start, stop + 1, step)


def _track_objects(track: Element, step: int, skipped: Counter[str]) -> Iterator[tuple[int, _Object]]:
    """A track's object in each frame that shows it. CVAT writes them all, but other tools only the key frames."""
    skipped.update(shape.tag for shape in track if shape.tag not in (*_OUTLINES, 'attribute'))
    shapes = sorted((shape for shape in track if shape.tag in _OUTLINES), key=lambda shape: int(shape.get('frame', '')))
    for shape, following in pairwise([*shapes, *shapes[-1:]]):
        if is_set(shape.get('outside')):
            continue
        item = _object(shape, track, track.get('id'))
        start = int(shape.get('frame', ''))
        stop = int(following.get('frame', ''))
        yield start, item
        # A gap after a frame that CVAT worked out itself is a frame that was deleted.
        for number in range(start + step, min(stop, _MOST_FRAMES), step) if shape.get('keyframe') != '0' else ():
            share = (number - start) / (stop - start)
            x, y, width, height = np.multiply(item.box, 1 - share) + np.multiply(_box(following), share)
            yield number, item._replace(box=(x, y, width, height))


def _object(shape: Element, owner: Element, track: str | None) -> _Object:
    """The object of a shape. Its ``owner`` is its track, if it has one."""
    attributes = _attributes(owner) | _attributes(shape)
    return _Object(
        name=normalize_name(owner.get('label', '')),
        box=_box(shape),
        is_crowd=any(is_set(attributes.get(key)) for key in CROWD_ATTRIBUTES),
        is_scored=any(is_detector_score(attributes.get(key)) for key in ('score', 'confidence')),
        is_automatic=owner.get('source') == 'auto',
        track=track,
    )


def _attributes(element: Element) -> dict[str, str]:
    return {normalize_name(item.get('name')): (item.text or '').strip() for item in element.iterfind('attribute')}


def _box(shape: Element) -> Box:
    def numbers(*keys: str) -> list[float]:
        values = finite_array([shape.get(key) for key in keys], (len(keys),))
        if values is None:
            raise ValueError(f'a <{shape.tag}> needs the numbers {", ".join(keys)}')
        return values.tolist()

    if shape.tag == 'box':
        return turned_box(corner_box(*numbers('xtl', 'ytl', 'xbr', 'ybr')), shape.get('rotation') or 0)
    if shape.tag == 'ellipse':
        x, y, across, down = numbers('cx', 'cy', 'rx', 'ry')
        return ellipse_box(x, y, across, down, shape.get('rotation') or 0)
    if shape.tag == 'mask':
        left, top, width, height = numbers('left', 'top', 'width', 'height')
        return left, top, width, height
    if shape.tag == 'cuboid':
        return polygon_box(numbers(*(f'{axis}{corner}{face}' for face in '12' for corner in _CORNERS for axis in 'xy')))
    return polygon_box(shape.get('points', '').replace(';', ',').split(','))
