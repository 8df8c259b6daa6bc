"""The images that an export is checked on, and those that int8 is calibrated on."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from mmclad.config.schema import Settings, normalize_name
from mmclad.datasets.coverage import spread
from mmclad.datasets.footage import spool_footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import as_displayed, open_rgb, read_header
from mmclad.demo.scenes import write_scenes
from mmclad.deploy.onnx.geometry import Size
from mmclad.errors import InputError, listing
from mmclad.files import atomic_writer, portable_path
from mmclad.runs.check_sets import CheckSet, read_check_sets, stored_check_set
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore

logger = logging.getLogger(__name__)

Source = Literal['check images', 'supplied images', 'generated scenes']
_MOST_SUPPLIED = 200
_GENERATED_PER_DOMAIN = 4


@dataclass(frozen=True)
class ImageSet:
    """Images to check on. Those with a ``domain`` have labels."""

    source: Source
    domain: str | None
    frames: Sequence[Frame]

    def at_size(self, size: Size, scratch: Path) -> 'ImageSet':
        """The set with all its images at the camera's size, since the graph takes only one."""
        return replace(self, frames=[_stretched(as_displayed(frame), size, scratch) for frame in self.frames])


def images_to_check(
    folder: RunFolder, settings: Settings, check_data: Mapping[str, str], footage: Sequence[str], scratch: Path
) -> list[ImageSet]:
    """The run's check sets and what is supplied, or generated scenes if there is nothing else."""
    supplied, domains = set(map(normalize_name, check_data)), folder.read_results()['columns']
    kept = {
        normalize_name(check.name)
        for check in _stored_checks(folder)
        if any(frame.path.is_file() for frame in check.frames)
    }
    settings = settings.model_copy(update=dict(check=settings.check.model_copy(update=dict(data=check_data))))
    sets = [
        ImageSet(
            'supplied images' if normalize_name(check.name) in supplied else 'check images', check.name, check.frames
        )
        for check in read_check_sets(folder, settings, only=kept | supplied)
        if check.images
    ]
    if sets and (unchecked := [name for name in domains if name not in {images.domain for images in sets}]):
        logger.info('The run has no check images of %s, so the graph is checked on the others.', listing(unchecked))
    if footage:
        sets.append(ImageSet('supplied images', None, _supplied(footage, scratch)))
    if not sets:
        write_scenes(scratch / 'scenes', train=(0, 0, 0, 0), test=_GENERATED_PER_DOMAIN)
        sets.append(ImageSet('generated scenes', None, _supplied([str(scratch / 'scenes')], scratch)))
    return sets


def usual_frame_size(folder: RunFolder, sets: Sequence[ImageSet]) -> Size:
    """The commonest size of the check images, which a run knows even if it keeps none."""
    sizes = Counter(frame.size for check in _stored_checks(folder) for frame in check.frames if frame.size)
    real = (frame for images in sets if images.source != 'generated scenes' for frame in images.frames)
    if not (sizes := sizes or Counter(header.size for frame in real if (header := read_header(frame.path)))):
        raise InputError(f'{folder.path} does not tell the size of its frames. Give it with --frame-size.')
    width, height = sizes.most_common(1)[0][0]
    if len(sizes) > 1:
        logger.info('The frames differ in size. The graph is for the commonest, %d x %d.', width, height)
    return width, height


def images_to_calibrate(folder: RunFolder, footage: Sequence[str], scratch: Path) -> list[Path]:
    """The supplied images, or else the memory. Never the check images, which are to judge the result."""
    if footage:
        return [frame.path for frame in _supplied(footage, scratch)]
    results = folder.read_results()
    store = FrameStore(folder.memory, results['classes'])
    memory = {domain: records for domain, records in store.tasks().items() if records}
    if not memory:
        raise InputError(
            f'{folder.path} has no replay memory to calibrate int8 on. Name images of all its domains: --int8 IMAGES.'
        )
    if missing := [name for name in results['columns'] if normalize_name(name) not in map(normalize_name, memory)]:
        logger.info('The memory has no image of %s to calibrate int8 on. The gate judges it too.', listing(missing))
    records = [record for records in memory.values() for record in records]
    store.check(records)
    return [store.frame(record).path for record in records]


def _stored_checks(folder: RunFolder) -> list[CheckSet]:
    results = folder.read_results()
    return [stored_check_set(folder, column, results['classes']) for column in range(len(results['columns']))]


def _supplied(footage: Sequence[str], scratch: Path) -> list[Frame]:
    folder = scratch / f'frames-{len(list(scratch.iterdir()))}'
    frames = spool_footage(list(map(portable_path, footage)), folder, every=None, most=_MOST_SUPPLIED)
    return spread(frames, _MOST_SUPPLIED)


def _stretched(frame: Frame, size: Size, scratch: Path) -> Frame:
    if frame.size == size:
        return frame
    image, path = open_rgb(frame.path), scratch / f'stretched-{len(list(scratch.iterdir()))}.jpg'
    with atomic_writer(path) as file:
        image.resize(size).save(file, 'JPEG', quality=95)
    return replace(frame, path=path, size=size, boxes=frame.boxes * np.tile(np.divide(size, image.size), 2))
