"""The parts for a stock Runner: each domain's mAP and forgetting, and distillation from a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from mmdet.registry import MODELS as MMDET_MODELS
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from torch import Tensor

from mmclad.boxes import Boxes
from mmclad.config.schema import METRIC_NAMES, EvaluationSpec, ScenarioSpec
from mmclad.datasets.frames import Frame
from mmclad.datasets.samplers import Images
from mmclad.datasets.scenario import Scenario, Split
from mmclad.detection.learner import DetectionLearner
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.precision import score
from mmclad.methods.distillation import Distiller
from mmclad.models.pretrained import load_checked
from mmclad.models.weights import fetch_weights
from mmclad.registry import METRICS, MODELS
from mmclad.runs.results import read_stored_scores

_INNER = 'detector.'


@METRICS.register_module()
class DomainMAP(BaseMetric):
    """Scores several splits from one pass over their images. It matches predictions to them by the image's path.

    Args:
        copies: For each image that the pass leaves out, the one with the same bytes.
    """

    default_prefix = 'continual'
    results: list[tuple[str, Boxes]]

    def __init__(
        self,
        splits: Sequence[Split],
        classes: Sequence[str],
        spec: EvaluationSpec,
        prefix: str | None = None,
        copies: Mapping[Path, Path] | None = None,
    ) -> None:
        super().__init__(prefix=prefix)
        self.splits = splits
        self.classes = classes
        self.spec = spec
        self.scores: list[dict[str, Any]] = []  # for each split, after the latest pass
        self._copies = copies or {}
        self._by_image: dict[str, Boxes] = {}

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            self.results.append((_key(sample['img_path']), boxes_of(sample['pred_instances'])))

    def evaluate(self, size: int) -> dict[str, float]:
        # MMEngine's way of collecting assumes equal shares, and leaves a folder behind.
        results = [result for share in all_gather_object(self.results) for result in share]
        self.results = []
        return self._prefixed(results)

    def evaluate_found(self, frames: Sequence[Frame], found: Sequence[Boxes]) -> dict[str, float]:
        """Take these detections on each frame in the place of a pass."""
        return self._prefixed([(_key(frame.path), boxes) for frame, boxes in zip(frames, found, strict=True)])

    def compute_metrics(self, results: list[tuple[str, Boxes]]) -> dict[str, float]:
        self._by_image = dict(results)
        self._by_image |= {_key(copy): self._by_image[_key(original)] for copy, original in self._copies.items()}
        self.scores = [
            score(split.frames, self.detections(split.frames), self.classes, self.spec) for split in self.splits
        ]
        flat = {}
        for split, scores in zip(self.splits, self.scores, strict=True):
            for metric in METRIC_NAMES:
                flat[f'{split.task}/{metric}'] = scores[metric]
                flat |= {f'{split.task}/{name}/{metric}': ap[metric] for name, ap in scores['per_class'].items()}
        return {key: value for key, value in flat.items() if value is not None}

    def has(self, frames: Sequence[Frame]) -> bool:
        """Whether the latest pass predicted all these frames."""
        return all(_key(frame.path) in self._by_image for frame in frames)

    def per_image(self, frames: Sequence[Frame]) -> list[Boxes]:
        """What the latest pass found on each frame."""
        try:
            return [self._by_image[_key(frame.path)] for frame in frames]
        except KeyError as error:
            raise InputError(f'The image {error} is to be scored, but the dataloader did not give it.') from error

    def detections(self, frames: Sequence[Frame]) -> Detections:
        """What the latest pass found on the frames, in one table."""
        return Detections.join(self.per_image(frames))

    def _prefixed(self, results: list[tuple[str, Boxes]]) -> dict[str, float]:
        return {f'{self.prefix}/{name}': value for name, value in self.compute_metrics(results).items()}


def boxes_of(found: Mapping[str, Tensor]) -> Boxes:
    """MMDetection's predicted instances of one image, as arrays."""
    return Boxes(
        found['bboxes'].cpu().double().numpy(), found['scores'].cpu().double().numpy(), found['labels'].cpu().numpy()
    )


def _key(path: str | Path) -> str:
    return os.path.normpath(Path(path).absolute())


@METRICS.register_module()
class ContinualMAP(DomainMAP):
    """Scores every task of a scenario, and tells how far each has fallen from an earlier score.

    Args:
        scenario: The config's ``scenario``. The model's labels must follow its ``classes``.
        evaluation: The config's ``evaluation``, which names the split and the metric of forgetting.
        prefix: What the keys start with. They go on ``<task>/<metric>`` or ``<task>/<class>/<metric>``.
        earlier: The score of each domain that was learned before, or where to read them: a run folder, or the JSON file
            that a Runner's test wrote with this metric.
        learned: The domains whose fall counts. The default is all that ``earlier`` has.
    """

    def __init__(
        self,
        scenario: Mapping[str, Any],
        evaluation: Mapping[str, Any] | None = None,
        prefix: str | None = None,
        earlier: str | Mapping[str, float] | None = None,
        learned: list[str] | None = None,
    ) -> None:
        tasks = Scenario(ScenarioSpec.model_validate(scenario))
        spec = EvaluationSpec.model_validate(evaluation or {})
        super().__init__(tasks.splits(spec.split), tasks.classes, spec, prefix)
        stored = read_stored_scores(earlier, spec, self.prefix) if isinstance(earlier, str) else earlier or {}
        domains = [split.task for split in self.splits]
        if learned is None:
            learned = [name for name in stored if name in domains or not isinstance(earlier, str)]
        unknown = [name for name in learned if name not in domains or name not in stored]
        if unknown or (earlier and not learned):
            raise InputError(
                f'ContinualMAP cannot measure forgetting for {listing(unknown or domains)}. The scenario has '
                f'{listing(domains)}, and there are earlier scores for {listing(stored)}.'
            )
        self._earlier = {name: stored[name] for name in learned}

    def compute_metrics(self, results: list[tuple[str, Boxes]]) -> dict[str, float]:
        flat = super().compute_metrics(results)
        now = {split.task: flat[key] for split in self.splits if (key := f'{split.task}/{self.spec.metric}') in flat}
        falls = {f'{name}/forgetting': score - now[name] for name, score in self._earlier.items() if name in now}
        means = dict(average=now.values(), forgetting=falls.values())
        return flat | falls | {name: mean(values) for name, values in means.items() if values}


@MODELS.register_module()
class DistilledDetector(DetectionLearner):
    """A detector that starts from a checkpoint and is distilled from it. Its checkpoints are the plain detector's.

    Args:
        detector: Any MMDetection detector's config.
        teacher: The weights of that detector to start from and stay near. Testing does not read them.
        losses: Registered distillation losses.
        on: Which images are distilled, for the losses that do not say so themselves.
        guarded: Whether to leave out the teacher's outputs where the labels show them wrong.
    """

    def __init__(
        self,
        detector: dict[str, Any],
        teacher: str,
        losses: list[dict[str, Any]],
        on: Images = 'replayed',
        guarded: bool = False,
    ) -> None:
        distiller = Distiller(losses=losses, on=on, guarded=guarded)
        super().__init__(MMDET_MODELS.build(detector), [distiller])
        distiller.check_parts(self.detector)
        del self._modules['data_preprocessor']  # the detector has it, and its buffers would be saved twice
        self._distiller = distiller
        self._teacher_source = teacher
        self.register_state_dict_post_hook(_without_inner_prefix)
        self.register_load_state_dict_pre_hook(_with_inner_prefix)

    def init_weights(self) -> None:
        """Load the teacher, and start as its copy. A Runner applies ``load_from`` or a resume after this."""
        load_checked(self.detector, fetch_weights(self._teacher_source).tensors, self._teacher_source, 'detector')
        self._distiller.start(self.detector)

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = 'loss') -> Any:
        if mode == 'loss':
            if self._distiller.teacher is None:
                raise RuntimeError('Call init_weights() before training, as a Runner does. It loads the teacher.')
            if 'replayed' not in data_samples[0]:
                self._distiller.check_without_replay('Train on a ReplayDataset')
        return super().forward(inputs, data_samples, mode)


def _without_inner_prefix(module: DistilledDetector, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename(state, prefix + _INNER, prefix)


def _with_inner_prefix(module: DistilledDetector, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + _INNER)


def _rename(state: dict[str, Tensor], old: str, new: str) -> None:
    # A state dict also has each module's version, and some modules convert weights that come without one.
    for entries in (state, getattr(state, '_metadata', {})):
        moved = {key: entries.pop(key) for key in list(entries) if key.startswith(old)}
        entries.update({new + key.removeprefix(old): value for key, value in moved.items()})
