"""The module that the Runner trains: the classifier, with the methods around each step."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.nn import functional

from mmclad.classification.classifier import Classifier
from mmclad.classification.methods import Step, StreamBatch, StreamMethod, StreamRun
from mmclad.classification.samples import Sample, images_of
from mmclad.engine.method_set import own_parameters, set_up_methods
from mmclad.errors import InputError, as_input_error, listing
from mmclad.registry import AUGMENTATIONS

_VIEWS_AT_ONCE = 64


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Within the block the model is in eval mode, and no gradients are kept."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


class StreamLearner(nn.Module):
    """Takes the steps that the methods plan for a batch, with their losses."""

    def __init__(self, model: Classifier, methods: Sequence[StreamMethod], augmentations: Sequence[Any]) -> None:
        super().__init__()
        self.model, self.methods = model, methods
        self._augmentations = list(map(AUGMENTATIONS.build, augmentations))

    def set_up_methods(
        self, classes: Sequence[str], batch_size: int, states: Sequence[dict[str, Any]], seed: int
    ) -> None:
        """Show each method its run. ``states`` are those of a checkpoint, or empty."""
        set_up_methods(
            self.methods, StreamRun(self.model, classes, batch_size, self.methods, self._predict), states, seed
        )
        self.method_parameters = own_parameters(self.methods, self.model)
        heads = [
            type(method).__name__ for method in self.methods if type(method).test_head is not StreamMethod.test_head
        ]
        if len(heads) > 1:
            raise InputError(f'{listing(heads)} each set the head. Keep one of them.')

    def plan(self, arrived: list[Sample]) -> list[Step]:
        """The steps to take for a batch that has arrived."""
        steps = [Step(list(arrived))]
        for method in self.methods:
            steps = method.plan(steps)
        return steps

    def train_step(self, step: Step, number: int, optim_wrapper: OptimWrapper) -> dict[str, float]:
        """Take one optimizer step, and return its losses. ``number`` counts the batches of the stream."""
        for method in self.methods:
            method.before_step(step)
        crops = self._augmented([*step.new, *step.replayed])
        crops = torch.cat([crops, crops.flip(-1)]) if step.mirrored else crops
        labels = torch.tensor([sample.label for sample in step.samples], device=crops.device)
        with optim_wrapper.optim_context(self):
            features = self.model.features(crops)
            batch = StreamBatch(step, number, crops, labels, features.float(), self.model.head(features).float())
            terms = self._losses(batch)
        total = torch.stack(list(terms.values())).sum()
        optim_wrapper.update_params(total)
        with torch.no_grad():
            for method in self.methods:
                method.observe(batch)
        return {name: term.item() for name, term in dict(loss=total, **terms).items()}

    def test_head(self) -> nn.Linear:
        """A copy of the head, as it is tested and saved."""
        head = copy.deepcopy(self.model.head)
        for weights in filter(None, (method.test_head() for method in self.methods)):
            head.load_state_dict(weights)
        return head

    def _losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        terms: dict[str, Any] = {}
        if not any(method.classifies for method in self.methods):
            terms['loss_cls'] = functional.cross_entropy(batch.logits, batch.labels)
        for method in self.methods:
            for name, term in method.losses(batch).items():
                terms[f'loss_{name}'] = terms.get(f'loss_{name}', 0) + term
        return terms

    def _augmented(self, samples: list[Sample]) -> Tensor:
        crops = images_of(samples)
        with as_input_error('augmentations'):
            for augment in self._augmentations:
                crops = torch.stack([augment(crop) for crop in crops])  # one by one, so that each gets its own draw
        return crops.to(self.model.head.weight.device)

    def _predict(self, samples: list[Sample]) -> Tensor:
        chunks = [samples[start : start + _VIEWS_AT_ONCE] for start in range(0, len(samples), _VIEWS_AT_ONCE)]
        with evaluating(self.model):
            return torch.cat([self.model(self._augmented(chunk)) for chunk in chunks])
