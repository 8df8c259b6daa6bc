"""Any detector as the jobs use it: a run, public weights, an export, or a user's own object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmclad.boxes import Boxes, Detector
from mmclad.config.experiment import Experiment
from mmclad.config.names import normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import open_rgb
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.datasets.video import Still
from mmclad.errors import InputError, listing
from mmclad.evaluation.operating_points import ThresholdRule
from mmclad.files import portable_path, sha256

if TYPE_CHECKING:
    from mmclad.detection.scoring import Inference
    from mmclad.engine.distributed import Ranks

# An image file, or its pixels: height by width by RGB, in uint8.
AnyImage = Path | np.ndarray
# Called as a pass goes on, with the number of images that it has just done.
OnImages = Callable[[int], None]
Thresholds = dict[str, float | None]

_AT_ONCE = 8  # images that a detector is given in one call
_THUMBNAIL = (8, 8)
_LEAST_FALLBACK = 0.5
_SOFTMAX_QUERIES = ('detr', 'yolos', 'DETR')
_WEIGHTS = ('model.pth', 'model.onnx', 'model.safetensors')


def _ignore(images: int) -> None:
    pass


class Model(ABC):
    """A ``Detector`` that also takes files, and says what is known of it. A subclass finds the boxes in arrays."""

    name: str
    classes: list[str]
    # What an export was shipped with: `thresholds`, and their `threshold_rule`.
    shipped: Mapping[str, Any] | None = None
    may_be_oracle = False  # it may have been made from the labels on purpose, as for an upper bound

    @abstractmethod
    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        """The boxes in each image, which is height by width by RGB, in uint8."""

    def detect(self, images: Sequence[AnyImage], on_images: OnImages = _ignore) -> list[Boxes]:
        """The boxes in each image, of any number."""
        found = []
        for start in range(0, len(images), _AT_ONCE):
            batch = list(map(pixels_of, images[start : start + _AT_ONCE]))
            found += self(batch)
            on_images(len(batch))
        return found

    def on_frames(self, frames: Sequence[Frame], on_images: OnImages = _ignore) -> list[Boxes]:
        """The boxes in the image of each frame."""
        return self.detect([frame.path for frame in frames], on_images)

    def describe(self, images: Sequence[AnyImage], on_images: OnImages) -> np.ndarray:
        """A row of features for each image, which tell scenes apart. Without a backbone, they are a thumbnail."""
        rows = []
        for image in images:
            thumbnail = Image.fromarray(pixels_of(image)).resize(_THUMBNAIL, Image.Resampling.BOX)
            rows.append(np.asarray(thumbnail, np.float32).ravel())
            on_images(1)
        return np.stack(rows)

    def detect_and_describe(self, images: Sequence[AnyImage], on_images: OnImages) -> list[tuple[Boxes, np.ndarray]]:
        """The boxes and the features of each image."""
        return list(zip(self.detect(images, on_images), self.describe(images, _ignore), strict=True))

    def thresholds(self, rule: str | None = None) -> Thresholds:
        """Each class's threshold, or None where it has none. A ``rule`` must be the one that they were chosen by."""
        if rule is not None and str(ThresholdRule.parse(rule)) != (self.shipped or {}).get('threshold_rule'):
            raise InputError(f'{self.name} has no held-out images to choose thresholds on. Give --min-score, or a run.')
        return dict(self.shipped['thresholds']) if self.shipped else dict.fromkeys(self.classes)

    @property
    def identity(self) -> str:
        """What tells it from other models, wherever it lies."""
        path = portable_path(self.name)
        files = filter(Path.is_file, (path, *(path / name for name in _WEIGHTS)))
        return next(map(sha256, files), self.name)

    @property
    def even_odds_at(self) -> float:
        """The score from which its boxes are kept where nothing is measured: as it was shipped, or as is usual."""
        shipped = [score for score in (self.shipped or {}).get('thresholds', {}).values() if score]
        return float(np.clip(np.median(shipped), 0.01, 0.99)) if shipped else self._usual_threshold

    @property
    def _usual_threshold(self) -> float:
        return 0.5

    @property
    def recipe(self) -> str:
        """All that decides its boxes in an image."""
        return repr((self.identity, self.classes))

    @property
    def trained_on(self) -> Fingerprints:
        """The images that it is known to have been trained on."""
        return Fingerprints.of([])

    @contextmanager
    def working(self, launcher: str | None = 'none') -> Iterator[None]:
        """Around a job that owns its process, and may fit that to a long pass."""
        yield


class OwnModel(Model):
    """A user's object of the ``Detector`` protocol, whose answers are checked."""

    may_be_oracle = True

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self.name = type(detector).__name__
        self.classes = list(map(str, detector.classes))
        if not self.classes or len(set(map(normalize_name, self.classes))) < len(self.classes):
            raise InputError(f'{self.name} needs classes with distinct names, and has: {listing(self.classes, 100)}.')

    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        answers = self._detector(images)
        try:
            found = list(map(Boxes.of, answers))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f'{self.name} must give a list of Boxes, or of objects with xyxy, confidence and class_id: {error}.'
            ) from error
        if len(found) != len(images):
            raise InputError(f'{self.name} gave {len(found)} results for {len(images)} images.')
        for boxes in found:
            if not np.isin(boxes.labels, range(len(self.classes))).all():
                raise InputError(f'{self.name} gave a label that is no index of its {len(self.classes)} classes.')
            if not (np.isfinite(boxes.xyxy).all() and ((boxes.scores >= 0) & (boxes.scores <= 1)).all()):
                raise InputError(f'{self.name} must give finite boxes, and scores from 0 to 1.')
            if (boxes.xyxy[:, 2:] < boxes.xyxy[:, :2]).any():
                raise InputError(
                    f'{self.name} gave a box that ends before it starts. Give left, top, right and bottom.'
                )
        return found


class TorchModel(Model):
    """A detector that an experiment builds, with its test pipeline. It is loaded when it first has to predict.

    Predicting changes nothing in the caller's process. Torch is imported late, so that a mistake shows before that.
    """

    _ranks: 'Ranks | None' = None  # those of the job that it is working for

    @property
    @abstractmethod
    def built_experiment(self) -> Experiment:
        """The experiment whose model and test pipeline these are."""

    @abstractmethod
    def build(self) -> Any:
        """The detector with its weights, on the CPU."""

    @property
    def _usual_threshold(self) -> float:
        """A softmax DETR learns to make light of "no object", and so scores high."""
        model = self.built_experiment.config.model
        return 0.85 if model.get('architecture', {}).get('model_type', model.type) in _SOFTMAX_QUERIES else 0.5

    @property
    def recipe(self) -> str:
        config = self.built_experiment.config
        return repr((super().recipe, config.model, config.test_pipeline, config.get('load_from'), config.amp))

    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        return self.detect(images)

    def detect(self, images: Sequence[AnyImage], on_images: OnImages = _ignore) -> list[Boxes]:
        return self._per_image(images, self._boxes, on_images)

    def describe(self, images: Sequence[AnyImage], on_images: OnImages) -> np.ndarray:
        return np.stack(self._per_image(images, self._features, on_images))

    def detect_and_describe(self, images: Sequence[AnyImage], on_images: OnImages) -> list[tuple[Boxes, np.ndarray]]:
        def both(data: Any) -> list[tuple[Boxes, np.ndarray]]:
            features = self._features(data)
            return list(zip(self._boxes(data), features, strict=True))

        return self._per_image(images, both, on_images)

    @contextmanager
    def working(self, launcher: str | None = 'none') -> Iterator[None]:
        from mmclad.engine.distributed import Ranks
        from mmclad.engine.process import mmdetection_process
        from mmclad.speedups.switches import tune_process

        experiment = self.built_experiment
        with ExitStack() as stack:
            self._ranks = stack.enter_context(Ranks(launcher))
            stack.callback(setattr, self, '_ranks', None)
            workers = experiment.settings.test_dataloader.num_workers
            stack.enter_context(mmdetection_process(experiment.config, self._ranks.device, workers))
            tune_process(experiment.settings.tuning)
            yield

    @cached_property
    def _loaded(self) -> tuple[Any, 'Inference']:
        from mmclad.detection.scoring import Inference
        from mmclad.engine.distributed import Ranks
        from mmclad.engine.process import mmdetection_process, to_device

        experiment = self.built_experiment
        ranks = self._ranks or Ranks('none')
        with mmdetection_process(experiment.config, ranks.device):
            detector = to_device(self.build(), ranks, experiment.uses_amp, experiment.settings.tuning)
            return detector, replace(Inference.of(experiment, ranks), ranks=Ranks('none'), is_seeded=False)

    def _per_image(self, images: Sequence[AnyImage], of_batch: Callable[[Any], Any], on_images: OnImages) -> list[Any]:
        """Files go through the pipeline's own loader, and through its workers."""
        if not len(images):
            return []
        detector, inference = self._loaded
        if self._ranks:  # the job puts the generators back, so a pipeline that draws can draw as it did in training
            inference = replace(inference, ranks=self._ranks, is_seeded=True)
        files = {at: Frame.unlabelled(at + 1, image) for at, image in enumerate(images) if isinstance(image, Path)}
        arrays = {at: pixels_of(image) for at, image in enumerate(images) if at not in files}
        values: dict[int, Any] = {}
        parts: list[dict[int, Any]] = [files, arrays]
        for part in filter(None, parts):
            values.update(
                zip(part, inference.per_image(detector, list(part.values()), of_batch, on_images), strict=True)
            )
        return [values[at] for at in range(len(images))]

    def _boxes(self, data: Any) -> list[Boxes]:
        from mmclad.detection.stock_runner import boxes_of

        return [boxes_of(sample.pred_instances) for sample in self._loaded[0].test_step(data)]

    def _features(self, data: Any) -> np.ndarray:
        from mmclad.models.adapted_detector import scene_features

        detector = self._loaded[0]
        inputs = detector.data_preprocessor(data, False)['inputs']
        own = getattr(detector, 'scene_features', None)  # a detector with adapters leaves them out
        return (own(inputs) if own else scene_features(detector.backbone, inputs)).float().cpu().numpy()


def image_of(still: Still) -> AnyImage:
    """An image's file, or a video's frame in RGB."""
    return still.source if still.pixels is None else still.pixels[..., ::-1]


def pixels_of(image: AnyImage) -> np.ndarray:
    """An image as a ``Detector`` takes it."""
    if isinstance(image, Path):
        return np.array(open_rgb(image))
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        kind = f'{image.dtype} of shape {image.shape}' if isinstance(image, np.ndarray) else type(image).__name__
        raise InputError(f'An image must be an array of height by width by RGB, in uint8, and this is {kind}.')
    return np.ascontiguousarray(image)


def shared_labels(old: Sequence[str], new: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each class of the old model and of the new one, its label in the old one. It is -1 unless both have it."""
    matched = ClassGraph.load().match(new, old)
    if not matched:
        raise InputError(f'The old model has {listing(old)}, and the new one none of those classes: {listing(new)}.')
    of_old = [label if name in matched.values() else -1 for label, name in enumerate(old)]
    return np.array(of_old), np.array([old.index(matched[name]) if name in matched else -1 for name in new])


def least_scores(thresholds: Thresholds, fallback: float | None = None) -> list[float]:
    """A threshold for every class. One without is rare or weak, so by default it gets the highest of the others."""
    if fallback is None:
        fallback = max([_LEAST_FALLBACK, *(score for score in thresholds.values() if score is not None)])
    return [fallback if score is None else score for score in thresholds.values()]
