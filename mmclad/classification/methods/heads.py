"""Heads that do not forget: those that are solved for from running sums, and CWR*."""

from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, validate_call
from torch import Tensor

from mmclad.classification.methods import Step, StreamBatch, StreamMethod
from mmclad.errors import InputError
from mmclad.registry import METHODS

_MOST_NUMBERS = 2**29


class _SolvedHead(StreamMethod):
    """A head that is solved for, not trained. It counts the new samples of each class, and sums their features.

    It stores no image. The sums do not depend on the order of the samples, so on frozen features nothing is forgotten.
    """

    def setup(self) -> None:
        head = self.run.model.head
        if head.bias is None:
            raise InputError('It needs a head with a bias, which CWR and model.bias=False take away.')
        classes, width = head.weight.shape
        shapes = dict(counts=(classes,), features=(classes, width)) | self._more_sums(classes, width)
        if any(torch.Size(shape).numel() > _MOST_NUMBERS for shape in shapes.values()):
            raise InputError(f'{classes} classes of {width} features would take over 4 GiB. Use fewer feature maps.')
        self._sums = {name: head.weight.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def _more_sums(self, classes: int, width: int) -> dict[str, tuple[int, ...]]:
        """The shapes of what else it sums."""
        return {}

    def observe(self, batch: StreamBatch) -> None:
        self._add(batch.features[batch.step.is_new].double(), batch.labels[batch.step.is_new])

    def _add(self, features: Tensor, labels: Tensor) -> None:
        for label in labels.unique().tolist():
            self._add_class(features[labels == label], label)

    def _add_class(self, features: Tensor, label: int) -> None:
        self._sums['counts'][label] += len(features)
        self._sums['features'][label] += features.sum(0)

    def _class_means(self) -> Tensor:
        return self._sums['features'] / self._sums['counts'].clamp(min=1)[:, None]

    def _nearest_mean_head(self, weight: Tensor) -> dict[str, Tensor]:
        """Picks the nearest mean among the classes seen. ``weight`` is the means times the metric's matrix."""
        bias = -(weight * self._class_means()).sum(1).float() / 2
        return dict(weight=weight.float(), bias=bias.masked_fill(self._sums['counts'] == 0, torch.finfo().min))

    def state_dict(self) -> dict[str, Any]:
        return self._sums

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {name: state[name].to(sums) for name, sums in self._sums.items()}


@METHODS.register_module()
class NearestClassMean(_SolvedHead):
    """Gives a sample the class whose mean feature is nearest to its own (Mensink et al., 2013)."""

    def test_head(self) -> dict[str, Tensor]:
        return self._nearest_mean_head(self._class_means())


@METHODS.register_module()
class StreamingLDA(_SolvedHead):
    """Linear discriminant analysis with one covariance for all classes, and equal priors (Hayes and Kanan, 2020).

    The covariance is the exact one of all samples seen, blended with the identity by ``shrinkage``.
    """

    @validate_call
    def __init__(self, shrinkage: Annotated[float, Field(gt=0, le=1)] = 1e-4) -> None:
        self._shrinkage = shrinkage

    def _more_sums(self, classes: int, width: int) -> dict[str, tuple[int, ...]]:
        return dict(products=(width, width))

    def _add(self, features: Tensor, labels: Tensor) -> None:
        super()._add(features, labels)
        self._sums['products'].addmm_(features.T, features)

    def test_head(self) -> dict[str, Tensor]:
        counts, features, products = self._sums.values()
        means = self._class_means()
        covariance = (1 - self._shrinkage) * (products - features.T @ means) / counts.sum()
        covariance.diagonal().add_(self._shrinkage)
        return self._nearest_mean_head(torch.linalg.solve(covariance, means.T).T)


@METHODS.register_module()
class AnalyticHead(_SolvedHead):
    """Solves for the head by class-balanced ridge regression.

    It minimises, over the classes seen, the mean of each class's mean ``|W f + b - one_hot|²``, plus a penalty on W.
    The penalty is ``ridge`` times the features' mean variance, so one value suits any backbone.

    A class with few samples is fitted too closely, so its unseen samples score too low. To make up for that, a class
    with n samples gets ``rare_bonus / √n`` added to its score.
    """

    @validate_call
    def __init__(self, ridge: PositiveFloat = 1.0, rare_bonus: NonNegativeFloat = 0) -> None:
        self._ridge = ridge
        self._rare_bonus = rare_bonus

    def _more_sums(self, classes: int, width: int) -> dict[str, tuple[int, ...]]:
        # Each class keeps its own products, since its weight changes with every sample that it gets.
        return dict(products=(classes, width, width))

    def _add_class(self, features: Tensor, label: int) -> None:
        super()._add_class(features, label)
        self._sums['products'][label].addmm_(features.T, features)

    def test_head(self) -> dict[str, Tensor]:
        counts, features, products = self._sums.values()
        shares = (counts > 0) / (counts > 0).sum().double()
        weights = shares / counts.clamp(min=1)
        mean = weights @ features
        covariance = torch.tensordot(weights, products, 1) - mean.outer(mean)
        covariance.diagonal().add_(self._ridge * covariance.diagonal().mean().clamp(min=1e-12))
        weight = torch.linalg.solve(covariance, (weights[:, None] * features - shares.outer(mean)).T).T
        bonus = self._rare_bonus * (counts > 0) / counts.clamp(min=1).sqrt()
        return dict(weight=weight.float(), bias=(shares - weight @ mean + bonus).float())


@METHODS.register_module()
class CWR(StreamMethod):
    """Trains a fresh head in each segment, and tests with a running blend of them (CWR*; Lomonaco et al., 2020)."""

    uses_boundaries = True

    def configure_model(self, model: dict[str, Any]) -> None:
        model['bias'] = False

    def setup(self) -> None:
        self._head = self.run.model.head.weight.data
        self._consolidated = torch.zeros_like(self._head)
        # The samples of each class, in the earlier segments and in this one.
        self._past = self._head.new_zeros(len(self._head))
        self._current = torch.zeros_like(self._past)

    def before_step(self, step: Step) -> None:
        if not self._current.any():
            self._head.zero_()
        labels = torch.tensor([sample.label for sample in step.samples])
        counts = labels.bincount(minlength=len(self._head)).to(self._current)
        # A class's row is loaded when it first appears. To do so at the segment's start would mean looking ahead.
        appearing = (counts > 0) & (self._current == 0)
        self._head[appearing] = self._consolidated[appearing]
        self._current = self._current + counts

    def end_segment(self) -> None:
        self._consolidated = self.test_head()['weight']
        self._past = self._past + self._current
        self._current = torch.zeros_like(self._current)

    def test_head(self) -> dict[str, Tensor]:
        """The consolidated head as it would be if the segment ended now."""
        blended = self._consolidated.clone()
        present = self._current > 0
        trained = self._head[present]
        weight = (self._past[present] / self._current[present]).sqrt()[:, None]
        blended[present] = (blended[present] * weight + trained - trained.mean()) / (weight + 1)
        return dict(weight=blended)

    def state_dict(self) -> dict[str, Any]:
        return dict(consolidated=self._consolidated, past=self._past, current=self._current)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._consolidated = state['consolidated'].to(self._head)
        self._past = state['past'].to(self._head)
        self._current = state['current'].to(self._head)
