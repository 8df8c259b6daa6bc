"""Cuts the BDD100K samples from the official download. The CSV files beside this list their frames, in order."""

import csv
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from mmclad.config.names import SPLITS
from mmclad.datasets.formats.discovery import read_jsons
from mmclad.datasets.formats.finder import ImageFinder, files_under
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import open_rgb, read_header
from mmclad.datasets.sizes import repaired
from mmclad.errors import InputError, listing
from mmclad.files import PARTIAL_SUFFIX, atomic_writer, read_json, write_json, writing_to
from mmclad.files.outputs import Output

logger = logging.getLogger(__name__)

FOUR_DOMAINS = Path(__file__).with_name('bdd_mini.csv')
NIGHTS = Path(__file__).with_name('bdd_night.csv')
_NIGHT_IMAGES = {'night-pool': 'images', 'night-val': '.', 'night-test': '.'}
_SOURCE_SIZE = (1280, 720)
_SIZE = (640, 360)
_SCALE = 0.5
_JPEG_QUALITY = 80
_CLASSES = ('person', 'rider', 'car', 'truck', 'bus', 'bike', 'motor')
_NAMES_OF_2020 = dict(pedestrian='person', bicycle='bike', motorcycle='motor')
_TAGS = ('timeofday', 'weather', 'scene')
_LABEL_FILES = ('bdd100k_labels_images_val.json', 'det_val.json')  # first that of 2018, which our figures are on


@dataclass(frozen=True)
class Cut:
    """What a cut came to."""

    folder: Path
    frames: dict[str, int]  # in each split
    missing: int


@dataclass(frozen=True)
class _Part:
    """A folder of a sample, with the images and the label file of each of its splits."""

    folder: Path
    splits: dict[str, str]  # by the frame's name
    image_folders: dict[str, Path]
    label_files: dict[str, Path]

    @property
    def images(self) -> dict[str, Path]:
        return {name: self.image_folders[split] / f'{name}.jpg' for name, split in self.splits.items()}


def cut_sample(sample: str, source: Path, out: Path) -> Cut:
    """Write a sample's images and labels. Images that are there already are kept, so a stopped cut goes on."""
    parts = [_four_domains(out)] if sample == 'bdd-mini' else [_four_domains(out / 'bdd-mini'), *_nights(out)]
    for part in parts:
        _refuse_other_data(part)
    images = {name: image for part in parts for name, image in part.images.items()}
    files = _files_by_name(source, [folder for part in parts for folder in part.image_folders.values()])
    frames, classes = _read_labels(files, images, source)
    if not any(image.name in files or image.is_file() for name, image in images.items() if name in frames):
        raise InputError(
            f'{source} has no frame of the sample with both its image and its labels. They are in the val split of '
            'BDD100K\'s "100K Images". Unpack those and their labels below it.'
        )
    counts: dict[str, int] = {}
    lost: set[str] = set()
    for part in parts:
        targets = {name: image for name, image in part.images.items() if name in frames}
        with writing_to(out, '--out'):
            _scale_images(files, targets.values())
            kept = {name: frames[name] for name, target in targets.items() if target.is_file()}
        counts |= _write_labels(part, kept, classes)
        lost |= targets.keys() - kept
    unlabelled = images.keys() - frames
    for lack, names in dict(labels=unlabelled, image=lost).items():
        if names:
            logger.warning(
                'Frames left out for lack of their %s: %d (%s).', lack, len(names), listing(sorted(names), 3)
            )
    return Cut(out, counts, len(unlabelled) + len(lost))


def _four_domains(folder: Path) -> _Part:
    image_folders: dict[str, Path] = {split: folder / split for split in SPLITS}
    label_files = {split: folder / 'annotations' / f'instance_{split}.json' for split in image_folders}
    return _Part(folder, _listed(FOUR_DOMAINS), image_folders, label_files)


def _nights(out: Path) -> Iterator[_Part]:
    listed = _listed(NIGHTS)
    for split, images in _NIGHT_IMAGES.items():
        folder = out / split
        splits = {name: split for name in listed if listed[name] == split}
        yield _Part(folder, splits, {split: folder / images}, {split: folder / 'labels.json'})


def _listed(path: Path) -> dict[str, str]:
    with path.open(newline='') as file:
        return {row['frame']: row['split'] for row in csv.DictReader(file)}


def _write_labels(part: _Part, frames: Mapping[str, Frame], classes: Sequence[str]) -> dict[str, int]:
    """Gives the number of frames in each split."""
    contents = _annotations(part, frames, classes)
    by_file = {part.label_files[split]: content for split, content in contents.items()}
    names = [file.relative_to(part.folder).as_posix() for file in by_file]
    output = Output(part.folder, 'mmclad-prepare', names, is_ours=lambda file: _is_part_of(file, by_file[file]))
    with output.writing() as staged:
        for name, content in zip(names, by_file.values(), strict=True):
            write_json(staged / name, content)
    return {split: len(content['images']) for split, content in contents.items()}


def _is_part_of(file: Path, content: Mapping[str, Any]) -> bool:
    """Whether a label file says of each of its images just what the new one does, so that nobody has edited it."""
    old = read_json(file)
    images = old.get('images', [])
    ids = {image.get('id') for image in images}

    def boxes(labels: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [dict(box, id=None) for box in labels.get('annotations', []) if box.get('image_id') in ids]

    has_same_images = images == [image for image in content['images'] if image['id'] in ids]
    return has_same_images and boxes(old) == boxes(content) and old.get('categories') == content['categories']


def _refuse_other_data(part: _Part) -> None:
    for image in part.images.values():
        if (header := read_header(image)) and header.size != _SIZE:
            raise InputError(f"{image} is not the sample's image of that name. Choose another --out.")
    ours = {f'{name}.jpg' for name in part.splits}
    for path in filter(Path.is_file, part.label_files.values()):
        content = read_json(path)
        images = content.get('images') if isinstance(content, dict) else None
        if images is None or any(image.get('file_name') not in ours for image in images):
            raise InputError(f'{path} holds other labels than those of the sample. Choose another --out.')


def _files_by_name(source: Path, image_folders: Collection[Path]) -> dict[str, Path]:
    """Other parts of BDD100K reuse the names of the 100K images, so a folder called 100k wins."""
    if not source.is_dir():
        raise InputError(f'{source} is no folder. Unpack the BDD100K download, and name the folder that holds it.')
    written = {folder.resolve() for folder in image_folders}
    files: dict[str, Path] = {}
    for path in files_under(source.resolve()):
        if path.parent not in written and (path.name.lower() not in files or '100k' in map(str.lower, path.parts)):
            files[path.name.lower()] = path
    return files


def _read_labels(files: Mapping[str, Path], names: Collection[str], source: Path) -> tuple[dict[str, Frame], list[str]]:
    whole = [files[name] for name in _LABEL_FILES if name in files]
    if not (labels := whole[:1] or [files[f'{name}.json'] for name in names if f'{name}.json' in files]):
        raise InputError(
            f"{source} has no labels of BDD100K's val split: {', '.join(_LABEL_FILES)} or a JSON file for each image. "
            'Unpack them below it, beside the images.'
        )
    logger.info('Reading the labels in %s.', labels[0] if whole else labels[0].parent)
    # The images are found already, so the finder gets a file as its root, which leaves it nothing to search.
    table, _ = read_jsons(labels, ImageFinder(labels[0], labels[0], labels[0]))
    frames = {frame.path.stem.lower(): frame for frame in table.frames}
    return frames, [_NAMES_OF_2020.get(name, name) for name in table.classes]


def _scale_images(files: Mapping[str, Path], targets: Collection[Path]) -> None:
    for folder in {target.parent for target in targets}:
        for partial in folder.glob(f'.*.jpg.*{PARTIAL_SUFFIX}'):
            partial.unlink()
    lacking = [target for target in targets if target.name in files and not target.is_file()]
    sources = [files[target.name] for target in lacking]
    pool = ThreadPoolExecutor()
    try:
        for _ in tqdm(pool.map(_scale_image, sources, lacking), total=len(lacking), leave=False, disable=None):
            pass
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every image


def _scale_image(image: Path, target: Path) -> None:
    try:
        scaled = open_rgb(image).resize(_SIZE, Image.Resampling.LANCZOS)
    except InputError as error:
        logger.warning('%s', error)
        return
    with atomic_writer(target) as file:
        scaled.save(file, 'JPEG', quality=_JPEG_QUALITY)


def _annotations(part: _Part, frames: Mapping[str, Frame], classes: Sequence[str]) -> dict[str, Any]:
    """A frame's id is its place in the list, so it is the same whichever others are missing."""
    images: dict[str, list[dict[str, Any]]] = defaultdict(list)
    boxes: dict[str, list[dict[str, Any]]] = defaultdict(list)
    box_ids = count(1)
    for id_, (name, split) in enumerate(part.splits.items(), 1):
        if frame := frames.get(name):
            tags = {tag: frame.attributes.get(tag, 'undefined') for tag in _TAGS}
            images[split].append(dict(id=id_, file_name=f'{name}.jpg', width=_SIZE[0], height=_SIZE[1], **tags))
            boxes[split] += [dict(id=next(box_ids), image_id=id_, **box) for box in _boxes(frame, classes)]
    categories = [dict(id=id_, name=name, supercategory=name) for id_, name in enumerate(_CLASSES, 1)]
    return {
        split: dict(images=images[split], annotations=boxes[split], categories=categories) for split in part.label_files
    }


def _boxes(frame: Frame, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    (frame,) = repaired([frame.of_size(_SOURCE_SIZE)], np.arange(len(classes)), len(classes), Counter())
    for box, label, is_crowd in zip(frame.boxes.tolist(), frame.labels, frame.crowd, strict=True):
        if classes[label] in _CLASSES:
            scaled = [round(side * _SCALE, 2) for side in box]
            category = _CLASSES.index(classes[label]) + 1
            yield dict(category_id=category, bbox=scaled, area=round(scaled[2] * scaled[3], 2), iscrowd=int(is_crowd))
