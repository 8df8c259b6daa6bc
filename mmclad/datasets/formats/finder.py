"""Walks a data set's folders, and finds the image that a label file names, also if that was moved or renamed."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath

from mmclad.config.names import SplitName
from mmclad.datasets.images import IMAGE_SUFFIXES
from mmclad.errors import InputError, listing
from mmclad.files import portable_path, portable_text

MAX_FILES = 5_000_000
SPLIT_WORDS: dict[str, SplitName] = dict(
    train='train',
    training='train',
    trainval='train',
    val='val',
    valid='val',
    validation='val',
    test='test',
    testing='test',
)
LABEL_COMMAND = 'mmclad-label'  # names the manifest of a folder that a teacher labelled


def split_named(text: str) -> SplitName | None:
    """The split that the last such word of a path or key stands for."""
    words = reversed(re.findall('[a-z]+', text.lower()))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def files_under(root: Path) -> Iterator[Path]:
    """In a fixed order, through links, and without the hidden files that archivers and editors leave."""
    seen = set()
    count = 0
    for folder, folders, names in os.walk(root, followlinks=True):
        parent = Path(folder)
        if (real := parent.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        if (count := count + len(names)) > MAX_FILES:
            raise InputError(f'{root} has more than {MAX_FILES:,} files. Name the folder of one data set.')
        folders[:] = sorted(name for name in folders if not name.startswith(('.', '__MACOSX')))
        yield from (parent / name for name in sorted(names) if not name.startswith('.'))


def images_under(root: Path) -> list[Path]:
    """The image files in a folder and below it, in a fixed order."""
    return [path for path in files_under(root) if path.suffix.lower() in IMAGE_SUFFIXES]


def by_folder(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files by their folder as it is written, which is much quicker than by ``Path.parent``."""
    groups = defaultdict(list)
    for file in files:
        groups[str(file).removesuffix(file.name)].append(file)
    return groups


def natural_order(path: Path) -> list[int | str]:
    """A sort key that puts frame_9 before frame_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r'([0-9]+)', str(path)))]


def path_parts(path: Path) -> tuple[str, ...]:
    """The parts of a path without letter case or the image's suffix, which exports change."""
    parts = unicodedata.normalize('NFC', _decoded('/'.join(path.parts)).casefold()).split('/')
    if path.suffix.lower() in IMAGE_SUFFIXES:
        parts[-1] = parts[-1].rpartition('.')[0]
    return tuple(parts)


class ImageFinder:
    """Finds the images that labels name: from ``base``, near the labels, or by how paths under ``root`` end."""

    def __init__(self, base: Path, root: Path, labels: Path) -> None:
        self.base = base
        self.root = root
        self._labels = labels
        self._splits: dict[Path, SplitName | None] = {}

    def __call__(self, written: Sequence[str]) -> list[Path]:
        """The images of one label file. A name that fits none gives a path that does not exist."""
        texts = list(map(portable_text, written))
        beside = [self._labels.parent] if self._labels.parent.is_relative_to(self.root) else []
        bases = dict.fromkeys([self.base, *beside, self.root])
        base = next((folder for folder in bases if any(map(os.path.isfile, map(folder.joinpath, texts)))), self.base)
        direct = list(map(base.joinpath, texts))
        if all(exists := list(map(os.path.isfile, direct))):
            return direct
        names = list(map(Path, texts))
        # Where some names are right, a missing clip_a/0.jpg is missing, and is not clip_b/0.jpg.
        is_moved = not any(exists)
        found = [
            path if is_there else self.search(name, is_moved or PureWindowsPath(name).anchor != '')
            for name, path, is_there in zip(names, direct, exists, strict=True)
        ]
        if is_moved and not all(found):  # a missing image belongs with those that were named alike
            folders = {name.parent: path.parent for name, path in zip(names, found, strict=True) if path}
            direct = [folders.get(name.parent, base / name.parent) / name.name for name in names]
        return [path or expected for path, expected in zip(found, direct, strict=True)]

    def search(self, name: Path, by_ending: bool = True) -> Path | None:
        """The image under the root whose path ends most like ``name``."""
        parts = path_parts(name) if self._by_ending else ()
        for start in range(len(parts) if by_ending else 1):
            if found := self._by_ending.get(parts[start:]):
                return self.choose(found, name)
        return None

    def of_label_file(self, file: Path, written: str | None = None, least_parts: int = 1) -> Path | None:
        """The image of a file that labels just one: that of the same name, or else of the ``written`` one.

        Splits often reuse names, so if the file's split has a folder of images, those of other splits are not taken.
        """
        name = portable_path(written) if written else file.absolute().with_suffix('.jpg')
        parts = path_parts(name)
        split = self._split_of(file.parent)
        is_split_kept = split is not None and split in self._image_splits
        for start in range(len(parts) - least_parts + 1):
            found = self._by_ending.get(parts[start:], ())
            if found := [path for path in found if not is_split_kept or self._split_of(path.parent) in (None, split)]:
                return self.choose(found, name)
        return None

    def direct(self, written: str, file: Path) -> Path:
        """Where the image that a label file names is, or would be, without a search."""
        places = [folder / portable_path(written) for folder in (self.base, file.parent)]
        return next(filter(os.path.isfile, places), places[0])

    def _split_of(self, place: Path) -> SplitName | None:
        if place not in self._splits:
            self._splits[place] = split_named(os.path.relpath(place, self.root))
        return self._splits[place]

    @cached_property
    def _images(self) -> list[Path]:
        return images_under(self.root)

    @cached_property
    def _image_splits(self) -> set[SplitName | None]:
        return set(map(self._split_of, {image.parent for image in self._images}))

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        index = defaultdict(list)
        depth = len(self.root.parts)
        for path in self._images:
            parts = path_parts(path)[depth:]
            for start in range(len(parts)):
                index[parts[start:]].append(path)
        return index

    def choose(self, found: list[Path], name: Path) -> Path:
        """Of the images that fit a name, the one nearest to the labels. A tie is refused."""
        if len(found) == 1:
            return found[0]
        split = self._split_of(self._labels)
        merits = [
            (
                len(os.path.commonpath([path.absolute(), self._labels.absolute()])),
                self._labels.stem.endswith(f'_{path.parent.name}'),  # CVAT's instances_night.json and images/night
                self._split_of(path.parent) == split,
                path.name == name.name,
                not (path.parent.parent / f'{LABEL_COMMAND}.manifest').is_file(),  # those images are copies
            )
            for path in found
        ]
        best = [path for path, merit in zip(found, merits, strict=True) if merit == max(merits)]
        if len(best) > 1:
            raise InputError(
                f'{self._labels} names the image {name}, which could be {listing(best, 3)}. '
                'Say which folder it means, with --images or img_dir.'
            )
        return best[0]


def _decoded(name: str) -> str:
    """A file name as it was typed. Python escapes the bytes that the locale lacks, such as those of Latin-1."""
    if name.isascii():
        return name
    with suppress(UnicodeEncodeError):
        written = name.encode(errors='surrogateescape')
        with suppress(UnicodeDecodeError):
            return written.decode()
        return written.decode('latin-1')
    return name
