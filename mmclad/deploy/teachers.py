"""Any model as a teacher: it speaks in the classes to label, shares images among ranks, and sees none twice."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from mmclad import __version__
from mmclad.boxes import Boxes
from mmclad.config.names import normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.deploy.models import Model, OnImages, OwnModel
from mmclad.deploy.run import AnyModel, is_public, open_model
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, MmcladError, listing
from mmclad.files import cache_folder, portable_path, read_json, sha256, write_bytes
from mmclad.labelling.panel import Member

logger = logging.getLogger(__name__)

CACHE_FORMAT = 1
_IMAGES_A_RANK = 8  # between two writes to the cache, and so the most that a kill loses


def open_teacher(model: AnyModel, classes: Sequence[str] | None) -> Model:
    """As ``open_model``. An open-vocabulary model is prompted with the ``classes``."""
    name = fspath(model) if isinstance(model, str | PathLike) and not isinstance(model, Model) else ''
    if not (name and is_public(name)):
        return open_model(model)
    from mmclad.deploy.open_vocabulary import EVEN_ODDS, OpenVocabularyModel
    from mmclad.deploy.public_models import open_detector
    from mmclad.models.weights import file_beside

    is_saved = '://' not in name
    if name.startswith('hf://') or is_saved:
        source = str(portable_path(name).absolute()) if is_saved else name.rstrip('/')
        config = read_json(file_beside(source, 'config.json'))
        if isinstance(config, dict) and str(config.get('model_type')) in EVEN_ODDS:
            if not classes:
                raise InputError(f'{name} has no classes of its own. Name those to find with --classes.')
            return OpenVocabularyModel(name, source, classes)
    return open_detector(name, suits_machine=True)


class Staff:
    """The models of one job. The first rank asks them for boxes, and the other ranks ``serve`` it.

    What a model finds is kept in the user's cache under the image's hash, so a job that was killed goes on from there.
    """

    def __init__(self, models: Sequence[Model], ranks: Ranks, job: str) -> None:
        self._models = models
        self._ranks = ranks
        self._job = job
        self._folders: dict[int, Path] = {}
        self._unproven: set[int] = set()  # the users' own objects that a stopped job has left boxes of
        self.on_images: OnImages = lambda images: None

    def member(self, model: Model, classes: Sequence[str], graph: ClassGraph) -> Member:
        """One of the models, with its boxes in these classes."""
        labels = graph.labels_among(model.classes, classes)
        pairs = ((name, classes[label]) for name, label in zip(model.classes, labels, strict=True) if label >= 0)
        if renamed := [f'{name} is {ours}' for name, ours in pairs if normalize_name(name) != normalize_name(ours)]:
            logger.info('From %s, %s.', model.name, listing(renamed, 100))

        def detect(images: Sequence[Path]) -> list[Boxes]:
            return [found.relabelled(labels) for found in self._detect(self._models.index(model), images)]

        return Member(model.name, np.isin(range(len(classes)), labels), detect, model.even_odds_at)

    def serve(self) -> None:
        """On a rank that is not the first, do its share of each request until there are no more."""
        while request := self._ranks.gather(None)[0]:
            with suppress(MmcladError):  # the first rank has it too, and ends the job
                self._shared(*request)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On the first rank, around all requests."""
        try:
            yield
        finally:
            self._ranks.gather(None)
        for index, folder in self._folders.items():
            if isinstance(self._models[index], OwnModel):  # nothing tells whether it will be the same next time
                shutil.rmtree(folder, ignore_errors=True)

    def _detect(self, index: int, images: Sequence[Path]) -> list[Boxes]:
        if not images:
            return []
        files = [self._folder(index) / f'{sha256(image)[:32]}.npy' for image in images]
        if index in self._unproven:
            self._check_is_unchanged(index, images, files)
        found = list(map(_read, files))
        missing = [at for at, boxes in enumerate(found) if boxes is None]
        size = _IMAGES_A_RANK * self._ranks.world_size
        for part in (missing[start : start + size] for start in range(0, len(missing), size)):
            request: Any = index, [images[at] for at in part]
            self._ranks.gather(request)
            for at, boxes in zip(part, self._shared(*request), strict=True):
                _write(files[at], boxes)
                found[at] = boxes
            self.on_images(len(part))
        self.on_images(len(images) - len(missing))
        return [boxes or Boxes() for boxes in found]

    def _check_is_unchanged(self, index: int, images: Sequence[Path], files: Sequence[Path]) -> None:
        """An object of the same type may have been mended since the job stopped. One image tells."""
        self._unproven.remove(index)
        known = ((image, boxes) for image, boxes in zip(images, map(_read, files), strict=True) if boxes)
        for image, before in islice(known, 1):
            (now,) = self._models[index].detect([image])
            if len(now) == len(before) and np.allclose(_as_rows(now), _as_rows(before), atol=1e-2):
                return
        shutil.rmtree(self._folder(index), ignore_errors=True)

    def _shared(self, index: int, images: Sequence[Path]) -> list[Boxes]:
        ranks = self._ranks
        with ranks.sharing_errors():
            own = self._models[index].detect(images[ranks.rank :: ranks.world_size])
        shares = ranks.gather(own)
        return [shares[at % ranks.world_size][at // ranks.world_size] for at in range(len(images))]

    def _folder(self, index: int) -> Path:
        if index not in self._folders:
            model = self._models[index]
            owner = (self._job, index) if isinstance(model, OwnModel) else None
            key = hashlib.sha256(ascii((__version__, model.recipe, owner)).encode()).hexdigest()[:32]
            self._folders[index] = cache_folder('teachers') / f'format{CACHE_FORMAT}' / key
            self._unproven.update([index] if owner and self._folders[index].is_dir() else [])
        return self._folders[index]


def _as_rows(found: Boxes) -> np.ndarray:
    return np.c_[found.xyxy, found.scores, found.labels]


def _read(file: Path) -> Boxes | None:
    try:
        rows = np.load(file, allow_pickle=False)
        return Boxes(rows[:, :4], rows[:, 4], rows[:, 5])
    except (OSError, ValueError, EOFError, IndexError):
        return None


def _write(file: Path, found: Boxes) -> None:
    content = BytesIO()
    np.save(content, _as_rows(found))
    try:
        write_bytes(file, content.getvalue())
    except OSError as error:
        raise InputError(
            f"Cannot keep the teacher's boxes in {file.parent}: {error.strerror}. Set XDG_CACHE_HOME to a folder that "
            'can be written.'
        ) from error
