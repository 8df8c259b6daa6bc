"""Learns a stream batch by batch: the classifier, the methods around each step, and CLAD-C's rules."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from mmclad.classification.classifier import Classifier
from mmclad.classification.crops import Crop, CropImages
from mmclad.classification.methods import Step, StreamBatch, StreamMethod, StreamRun
from mmclad.classification.methods.base import Sample, SampleTracker
from mmclad.config.schema import Rule
from mmclad.engine.method_set import own_parameters, set_up_methods
from mmclad.engine.runner import StepLoop, diverged
from mmclad.errors import InputError, as_input_error, listing
from mmclad.registry import AUGMENTATIONS, LOOPS
from mmclad.runs.results import rules_verdict
from mmclad.seeding import derive_seed, reseed

MOST_NEW = 10
MOST_HELD = 1000
MOST_PARAMETERS = 25_557_032 * 105 // 100  # ResNet-50's, and a twentieth
_ALLOWED_PRETRAINING = ('none', 'imagenet-1k')
_VIEWS_AT_ONCE = 64


class StreamLearner(nn.Module):
    """Takes the steps that the methods plan for a batch, with their losses."""

    def __init__(self, model: Classifier, methods: Sequence[StreamMethod], augmentations: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self.methods = methods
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
        crops = torch.stack([sample.image for sample in samples])
        with as_input_error('augmentations'):
            for augment in self._augmentations:
                crops = torch.stack([augment(crop) for crop in crops])  # one by one, so that each gets its own draw
        return crops.to(self.model.head.weight.device)

    def _predict(self, samples: list[Sample]) -> Tensor:
        chunks = [samples[start : start + _VIEWS_AT_ONCE] for start in range(0, len(samples), _VIEWS_AT_ONCE)]
        with evaluating(self.model):
            return torch.cat([self.model(self._augmented(chunk)) for chunk in chunks])


@dataclass(frozen=True)
class Segment:
    """The crops of one drive, and their pixels."""

    crops: Sequence[Crop]
    images: CropImages


class Arrivals:
    """Gives any batch of the stream by its number. It stands where a Runner expects its dataloader.

    Args:
        sizes: How many samples each segment has. A segment's last batch may be short.
        segments: Their crops, with None for those that a resumed run has finished.
        passes: How often each segment comes.
        batch_size: The new samples in a batch.
        classes: For MMEngine's hooks, which look for them on a dataset.
        shuffle_seed: Shuffles a stream of one segment.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        segments: Sequence[Segment | None],
        passes: Sequence[int],
        batch_size: int,
        classes: Sequence[str],
        shuffle_seed: int | None = None,
    ) -> None:
        self.dataset = SimpleNamespace(metainfo=dict(classes=tuple(classes)))
        self._segments = segments
        self._batch_size = batch_size
        self._sizes = sizes
        self._first_positions = np.cumsum([0, *sizes]).tolist()
        self._per_pass = [math.ceil(size / batch_size) for size in sizes]
        lengths = np.multiply(self._per_pass, passes)
        self.starts: list[int] = np.cumsum([0, *lengths]).tolist()  # the first batch of each segment, and the end
        self._order = None if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(sizes[0])

    def __len__(self) -> int:
        return self.starts[-1]

    def segment_of(self, number: int) -> int:
        """The index of the segment that a batch is in."""
        return int(np.searchsorted(self.starts, number, side='right')) - 1

    def batch(self, number: int) -> list[Sample]:
        """The samples of a batch, in their order."""
        index = self.segment_of(number)
        segment = self._segments[index]
        first = (number - self.starts[index]) % self._per_pass[index] * self._batch_size
        assert segment
        places = range(first, min(first + self._batch_size, self._sizes[index]))
        passes_before = (number - self.starts[index]) // self._per_pass[index]
        offset = self._first_positions[index] + passes_before * self._first_positions[-1]
        return [
            Sample(
                position=offset + place,
                image=torch.from_numpy(segment.images[at]).permute(2, 0, 1).contiguous(),
                label=segment.crops[at].label,
                source=segment.crops[at].image.name,
            )
            for place, at in zip(places, places if self._order is None else self._order[places], strict=True)
        ]


class Rules:
    """Refuses a breach of any of CLAD-C's rules that is not ``lifted``, and says which the run kept.

    ``broken`` has those that the plan itself breaks. Looking ahead needs no check, since the loop leaves no way.
    """

    def __init__(
        self,
        model: nn.Module,
        methods: Sequence[StreamMethod],
        batch_size: int,
        pretraining: str | None,
        broken: Mapping[Rule, str],
        lifted: list[Rule],
    ) -> None:
        self._model = model
        self._methods = methods
        self._pretraining = pretraining
        self._lifted = lifted
        self._broken: dict[Rule, str] = {}
        self.most_held = 0
        self.most_parameters = 0

        for rule, how in broken.items():
            self._breach(rule, how)
        if batch_size > MOST_NEW:
            self._breach('batch_size', f'it takes {batch_size} new samples a batch, over {MOST_NEW}')
        if (memory := sum(method.memory_size for method in methods)) > MOST_HELD:
            self._breach('memory', f'its methods hold up to {memory} samples, over {MOST_HELD}')
        self.count_parameters()

    @property
    def tolerated(self) -> float:
        """The count of held samples past which it matters that it is exact."""
        return math.inf if 'memory' in self._lifted else MOST_HELD

    def note_held(self, count: int) -> None:
        """Take note of how many samples the methods hold now."""
        self.most_held = max(self.most_held, count)
        if self.most_held > MOST_HELD:
            self._breach('memory', f'its methods hold {self.most_held} samples, over {MOST_HELD}')

    def count_parameters(self) -> None:
        """The model's, and all numbers that the methods keep beside samples, such as a teacher's."""
        states = tree_leaves([method.state_dict() for method in self._methods])
        count = sum(leaf.numel() for leaf in (*self._model.parameters(), *states) if isinstance(leaf, Tensor))
        self.most_parameters = max(self.most_parameters, count)
        if self.most_parameters > MOST_PARAMETERS:
            self._breach('parameters', f'it keeps {self.most_parameters:,} parameters, over {MOST_PARAMETERS:,}')

    def verdict(self) -> dict[str, Any]:
        """The ``rules`` of the results."""
        return dict(
            rules_verdict(list(self._broken.values()), self._pretraining, _ALLOWED_PRETRAINING),
            lifted=self._lifted,
            memory=self.most_held,
            parameters=self.most_parameters,
            uses_boundaries=any(method.uses_boundaries for method in self._methods),
        )

    def _breach(self, rule: Rule, how: str) -> None:
        if rule not in self._lifted:
            raise InputError(
                f"The run breaks a rule of CLAD-C: {how}. To do so on purpose, add '{rule}' to stream.lift."
            )
        self._broken[rule] = how


@LOOPS.register_module()
class StreamLoop(StepLoop):
    """An iteration is one batch of the stream, however many optimizer steps the methods take on it."""

    def __init__(
        self, runner: Runner, dataloader: Arrivals, first_step: int, tracker: SampleTracker, rules: Rules
    ) -> None:
        super().__init__(runner, dataloader, first_step, len(dataloader), epoch_length=len(dataloader))
        self.steps_taken = 0  # on the latest batch
        self._arrivals = dataloader
        self._tracker = tracker
        self._rules = rules

    def run_step(self) -> None:
        runner = self.runner
        runner.call_hook('before_train_iter', batch_idx=self.iter)
        reseed(derive_seed(runner.seed, 'batch', self.iter))
        outputs = self._learn_batch(runner.model)
        self._rules.note_held(self._tracker.count(self._rules.tolerated))
        runner.call_hook('after_train_iter', batch_idx=self.iter, outputs=outputs)

    def _learn_batch(self, learner: StreamLearner) -> dict[str, float]:
        """When this returns, only methods still refer to the batch's samples."""
        arrived = list(map(self._tracker.track, self._arrivals.batch(self.iter)))
        steps = learner.plan(arrived)
        self.steps_taken = len(steps)
        if len(steps) > 1:  # a batch that outlives a step is held too
            self._rules.note_held(self._tracker.count(self._rules.tolerated))
        outputs: dict[str, float] = defaultdict(float, loss=0)
        for step in steps:
            for name, value in learner.train_step(step, self.iter, self.runner.optim_wrapper).items():
                outputs[name] += value / len(steps)
        if not math.isfinite(outputs['loss']):
            raise diverged(outputs, f'batch {self.iter + 1} of the stream', arrived[0].source)
        for method in learner.methods:
            method.remember(list(arrived))
        return outputs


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
