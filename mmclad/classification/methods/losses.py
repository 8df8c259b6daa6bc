"""The losses of online methods: on a step's own samples, on replayed ones, and against earlier outputs."""

import copy
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, validate_call
from torch import Tensor
from torch.nn import functional

from mmclad.classification.classifier import Classifier
from mmclad.classification.methods import Sample, StreamBatch, StreamMethod
from mmclad.errors import InputError
from mmclad.models.weights import cpu_state
from mmclad.registry import METHODS

Fraction = Annotated[float, Field(ge=0, lt=1)]


@METHODS.register_module()
class LabelSmoothing(StreamMethod):
    """The cross-entropy with smoothed labels (Szegedy et al., 2016)."""

    classifies = True

    @validate_call
    def __init__(self, amount: Fraction = 0.1) -> None:
        self._amount = amount

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        return dict(smoothed=functional.cross_entropy(batch.logits, batch.labels, label_smoothing=self._amount))


@METHODS.register_module()
class BalancedFocal(StreamMethod):
    """The class-balanced focal loss (Cui et al., 2019).

    A class that has n samples in the step is weighted by (1 - beta) / (1 - beta^n).
    """

    classifies = True

    @validate_call
    def __init__(self, alpha: PositiveFloat = 0.5, gamma: NonNegativeFloat = 0, beta: Fraction = 0.81) -> None:
        self._alpha = alpha
        self._gamma = gamma
        self._beta = beta

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        surprise = functional.cross_entropy(batch.logits, batch.labels, reduction='none')
        balance = (1 - self._beta) / (1 - self._beta ** batch.labels.bincount()[batch.labels])
        focus = (-torch.expm1(-surprise)).clamp(min=1e-12) ** self._gamma
        return dict(focal=self._alpha * (balance * focus * surprise).mean())


@METHODS.register_module()
class Contrastive(StreamMethod):
    """Pulls unit features of one class together, and pushes others ``margin`` apart (after Hadsell et al., 2006)."""

    @validate_call
    def __init__(self, weight: NonNegativeFloat = 0.3, margin: PositiveFloat = 1) -> None:
        self._weight = weight
        self._margin = margin

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        cosines, same, different = _pairs(batch)
        distances = (2 - 2 * cosines).clamp(min=1e-12).sqrt()
        pulls = distances[same]
        pushes = (self._margin - distances[different]).relu()
        return dict(contrastive=self._weight * (_mean_of_active(pulls) + _mean_of_active(pushes)))


@METHODS.register_module()
class SupervisedContrastive(StreamMethod):
    """The supervised contrastive loss (Khosla et al., 2020), over the samples whose class occurs twice in the step."""

    @validate_call
    def __init__(self, weight: NonNegativeFloat = 0.1, temperature: PositiveFloat = 0.1) -> None:
        self._weight = weight
        self._temperature = temperature

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        cosines, same, different = _pairs(batch)
        anchors = same.any(1)
        logits = (cosines / self._temperature).masked_fill(~(same | different), -torch.inf)[anchors]
        surprises = -logits.log_softmax(1).masked_fill(~same[anchors], 0).sum(1) / same[anchors].sum(1)
        return dict(supervised_contrastive=self._weight * surprises.sum() / max(len(surprises), 1))


class ReplayLoss(StreamMethod):
    """The base of losses that treat a step's new and replayed samples apart. Each goes with any memory."""

    def setup(self) -> None:
        if not any(method.memory_size for method in self.run.methods):
            raise InputError('It works on replayed samples. Put a memory, such as ExperienceReplay, before it.')


class StoredLogits(ReplayLoss):
    """The base of losses on the logits that a sample got on arriving."""

    def observe(self, batch: StreamBatch) -> None:
        for sample, logits in zip(batch.step.new, batch.logits.cpu(), strict=False):
            sample.notes['logits'] = logits.clone()

    @staticmethod
    def now_and_stored(batch: StreamBatch) -> tuple[Tensor, Tensor]:
        """The two logits of each replayed sample. Mirrored copies have none stored, and are left out."""
        stored = torch.stack([sample.notes['logits'] for sample in batch.step.replayed]).to(batch.logits)
        return batch.logits[len(batch.step.new) :][: len(stored)], stored


@METHODS.register_module()
class ERACE(ReplayLoss):
    """The asymmetric cross-entropy of ER-ACE (Caccia et al., 2022).

    New samples do not push down a class that has been seen and is not among them. Replayed ones push on all classes.
    """

    classifies = True

    def setup(self) -> None:
        super().setup()
        self._seen: set[int] = set()

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        is_new = batch.labels.new_tensor(batch.step.is_new, dtype=torch.bool)
        mask = batch.logits.new_zeros(batch.logits.shape[1])
        mask[list(self._seen - {sample.label for sample in batch.step.new})] = -torch.inf
        return dict(
            new=_cross_entropy(batch.logits[is_new] + mask, batch.labels[is_new]),
            replayed=_cross_entropy(batch.logits[~is_new], batch.labels[~is_new]),
        )

    def observe(self, batch: StreamBatch) -> None:
        self._seen.update(sample.label for sample in batch.step.new)

    def state_dict(self) -> dict[str, Any]:
        return dict(seen=sorted(self._seen))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = set(state['seen'])


@METHODS.register_module()
class DERPP(StoredLogits):
    """DER++ (Buzzega et al., 2020).

    Every second replayed sample is held to its stored logits by the squared error, times ``alpha``. The others are
    held to their labels by the cross-entropy, times ``beta``.
    """

    classifies = True

    @validate_call
    def __init__(self, alpha: NonNegativeFloat = 0.1, beta: NonNegativeFloat = 0.5) -> None:
        self._alpha = alpha
        self._beta = beta

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        step = batch.step
        zero = batch.logits.new_zeros(())
        new = _cross_entropy(batch.logits[step.is_new], batch.labels[step.is_new])
        if not step.replayed:
            return dict(new=new, replayed=zero, distill_logits=zero)
        now, stored = self.now_and_stored(batch)
        labels = batch.labels[len(step.new) :][: len(now)]
        return dict(
            new=new,
            replayed=self._beta * _cross_entropy(now[1::2], labels[1::2]),
            distill_logits=self._alpha * functional.mse_loss(now[::2], stored[::2]),
        )


@METHODS.register_module()
class LogitDistillation(StoredLogits):
    """Holds replayed samples to the logits that they got on arriving, much as DER does (Buzzega et al., 2020).

    ``weights`` lists pairs of a batch number and the weight of the loss from that batch on.
    """

    @validate_call
    def __init__(
        self,
        temperature: PositiveFloat = 0.5,
        weights: tuple[tuple[NonNegativeInt, NonNegativeFloat], ...] = ((0, 1.0),),
    ) -> None:
        self._temperature = temperature
        self._weights = sorted(weights, reverse=True)

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        weight = next((weight for first, weight in self._weights if batch.number >= first), 0)
        if not weight or not batch.step.replayed:
            return dict(distill_logits=batch.logits.new_zeros(()))
        return dict(distill_logits=weight * _divergence(*self.now_and_stored(batch), self._temperature))


@METHODS.register_module()
class LwF(StreamMethod):
    """Learning without forgetting (Li and Hoiem, 2016): holds the model's outputs near an earlier model's.

    The teacher is the model at the last segment's end, or is renewed ``every`` so many batches.
    """

    @validate_call
    def __init__(
        self, weight: NonNegativeFloat = 1, temperature: PositiveFloat = 2, every: PositiveInt | None = None
    ) -> None:
        self._weight = weight
        self._temperature = temperature
        self._every = every
        self.uses_boundaries = every is None
        self._batches = 0
        self._has_learned = False

    def setup(self) -> None:
        self._teacher = self._frozen_copy()  # made now, so that its parameters are counted before training starts

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        if not self._has_learned:
            return dict(distill_teacher=batch.logits.new_zeros(()))
        teacher = self._teacher(batch.crops).float()
        return dict(distill_teacher=self._weight * _divergence(batch.logits, teacher, self._temperature))

    def remember(self, arrived: list[Sample]) -> None:
        self._batches += 1
        if self._every and self._batches % self._every == 0:
            self.end_segment()

    def end_segment(self) -> None:
        self._teacher = self._frozen_copy()
        self._has_learned = True

    def state_dict(self) -> dict[str, Any]:
        return dict(teacher=cpu_state(self._teacher), batches=self._batches, has_learned=self._has_learned)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._teacher.load_state_dict(state['teacher'])
        self._batches = state['batches']
        self._has_learned = state['has_learned']

    def _frozen_copy(self) -> Classifier:
        return copy.deepcopy(self.run.model).requires_grad_(False).eval()


def _pairs(batch: StreamBatch) -> tuple[Tensor, Tensor, Tensor]:
    """The cosine of each pair of features, and which pairs of two samples have the same class and which do not."""
    unit = functional.normalize(batch.features)
    same = batch.labels[:, None] == batch.labels
    return (unit @ unit.T).float(), same & ~torch.eye(len(same), dtype=torch.bool, device=same.device), ~same


def _mean_of_active(terms: Tensor) -> Tensor:
    return terms.sum() / (terms > 0).sum().clamp(min=1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """It is 0 where there is no sample."""
    return functional.cross_entropy(logits, labels, reduction='sum') / max(len(labels), 1)


def _divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    ours, theirs = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * functional.kl_div(ours, theirs, reduction='batchmean', log_target=True)
