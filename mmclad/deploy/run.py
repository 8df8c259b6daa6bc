"""``Run``, which is a finished run and its detector in one, and the opening of any other ``MODEL``."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmclad.boxes import Detector
from mmclad.config.experiment import Experiment
from mmclad.datasets.footage import Footage
from mmclad.datasets.images import VIDEO_SUFFIXES
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.deploy.models import AnyImage, Model, OwnModel, Thresholds, TorchModel, image_of, least_scores
from mmclad.deploy.thresholds import choose_thresholds
from mmclad.errors import InputError, suggestion
from mmclad.evaluation.operating_points import BEST_F1, DEFAULT_MIN_SCORE, ThresholdRule
from mmclad.files import portable_path
from mmclad.gate.clearance import lineage
from mmclad.gate.verdict import read_verdict
from mmclad.results import Gate
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)

AnyPath = str | PathLike[str]
AnyModel = AnyPath | Detector

_FRAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Box:
    """A detected object as ``Run.predict`` lists it, in pixels from the image's top left corner."""

    name: str
    score: float
    x: float
    y: float
    width: float
    height: float


class Run(FinishedRun, TorchModel):
    """A finished run. It is a ``Detector``, and the keys of its ``results`` are its attributes too."""

    def __init__(self, path: AnyPath, options: Mapping[str, Any] | None = None) -> None:
        """``options`` change dotted keys of its config for predicting."""
        super().__init__(path)
        self.name = str(self.path)
        self._options = options

    if not TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any:
            if key not in vars(self).get('results', ()):
                raise AttributeError(f'A Run has no "{key}"')
            return getattr(self.results, key)

    def __repr__(self) -> str:
        return f'Run({self.name!r})'

    def __fspath__(self) -> str:
        return self.name

    @cached_property
    def gate(self) -> Gate | None:
        """The verdict on an update. None if it is no update, or was never judged."""
        verdict = read_verdict(self)
        return verdict.as_json() if verdict else None

    @cached_property
    def lineage(self) -> list[dict[str, Any]]:
        """The ``id``, ``name``, ``domains`` and ``verdict`` of this run, of its parent, and so on."""
        return lineage(self)

    def predict(
        self,
        images: AnyPath | np.ndarray | Iterable[AnyPath | np.ndarray],
        min_score: float = DEFAULT_MIN_SCORE,
        thresholds: Mapping[str, float | None] | None = None,
        every: float | None = None,
    ) -> list[list[Box]]:
        """The boxes of each image file, RGB array or frame of a video, the surest first. One counts as a list of one.

        A class that has one of the ``thresholds`` is cut at that, and any other at ``min_score``. ``every`` thins a
        video to a frame in so many seconds.
        """
        for name in set(thresholds or ()) - set(self.classes):
            advice = suggestion(name, self.classes)
            raise InputError(f'There is a threshold for "{name}", which the model lacks. {advice}')
        least = least_scores(dict.fromkeys(self.classes) | dict(thresholds or {}), min_score)
        stream = _images_of(images, every)
        listed = []
        while chunk := list(islice(stream, _FRAMES_AT_ONCE)):
            for found in self.detect(chunk):
                kept = found.above(least).surest_first()
                rows = zip(kept.labels.tolist(), kept.scores.tolist(), kept.xywh.tolist(), strict=True)
                listed.append([Box(self.classes[label], score, *box) for label, score, box in rows])
        return listed

    def thresholds(self, rule: str | None = BEST_F1) -> Thresholds:
        """Each class's threshold on held-out images, by the rule ``f1``, ``precision=0.9`` or ``recall=0.8``.

        A class that has too few held-out boxes, or cannot meet the rule, gets None and a warning.
        """
        self.check_is_detection()
        chosen = choose_thresholds(self, self, ThresholdRule.parse(BEST_F1 if rule is None else rule))
        for note in chosen.notes:
            logger.warning('%s', note)
        return chosen.classes

    @property
    def threshold_rule(self) -> str:
        """The rule by which its gate chose thresholds, and an export does."""
        verdict = read_verdict(self)
        return verdict.thresholds.rule if verdict and verdict.thresholds else BEST_F1

    @property
    def trained_on(self) -> Fingerprints:
        return self.trained.prints

    @cached_property
    def built_experiment(self) -> Experiment:
        self.check_is_detection()
        experiment = self.experiment(self._options)
        if not self._options:
            return experiment
        from mmclad.detection.method_tasks import with_configured_model

        return with_configured_model(experiment)

    def build(self) -> Any:
        from mmclad.models.building import ModelBuilder

        return ModelBuilder.of(self.built_experiment).trained(self.folder.model)


def is_public(name: str) -> bool:
    """Whether it is the address of public weights, or a folder that ``transformers`` saved."""
    return '://' in name or (portable_path(name) / 'model.safetensors').is_file()


def open_model(model: AnyModel) -> Model:
    """The detector that a ``MODEL`` is or names. Nothing large is read or fetched until it has to predict."""
    if isinstance(model, Model):
        return model
    if isinstance(model, Detector):
        return OwnModel(model)
    if not isinstance(model, str | PathLike):
        raise InputError(f'A model is a path, an address, or an object with classes and __call__, and not {model!r}.')
    name = fspath(model)
    path = portable_path(name)
    if '://' not in name and RunFolder(path).has_record:
        return Run(path)
    if path.suffix.lower() == '.onnx' or (path / 'model.onnx').is_file():
        from mmclad.deploy.onnx.model import OnnxModel

        return OnnxModel.open(path)
    if is_public(name) or (path / 'export.json').is_file():
        from mmclad.deploy.public_models import open_detector

        return open_detector(name)
    if (path / 'results.json').is_file():
        return Run(path)
    advice = 'does not exist' if not path.exists() else 'is not a finished run, nor any other model'
    raise InputError(
        f'{path} {advice}. Give the --work-dir of a run, an export, an ONNX file, a folder saved by transformers, '
        'hf://owner/name or mmdet://config-name.'
    )


def place_for_output(model: Model, out: AnyPath) -> Path:
    """Where ``--out`` is. A run's own folder is never written to."""
    return model.outside(out, '--out') if isinstance(model, Run) else portable_path(fspath(out))


def _images_of(
    images: AnyPath | np.ndarray | Iterable[AnyPath | np.ndarray], every: float | None
) -> Iterator[AnyImage]:
    is_one = isinstance(images, str | PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4)
    listed: Any = [images] if is_one else images
    for image in listed:
        if not isinstance(image, str | PathLike):
            yield image
        elif (path := Path(image)).is_dir() or path.suffix.lower() in VIDEO_SUFFIXES:
            yield from map(image_of, Footage([path], every))
        else:
            yield path
