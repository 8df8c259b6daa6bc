"""What an online method is, and what the engine shows it. Nothing here leads to samples that have yet to arrive."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from mmclad.classification.classifier import Classifier

_PACKED = '__sample__'


@dataclass(frozen=True, eq=False)
class Sample:
    """One labelled crop of the stream."""

    position: int  # in the stream
    image: Tensor  # RGB bytes, channels first
    label: int
    source: str  # the name of the frame that it was cut from
    notes: dict[str, Tensor] = field(default_factory=dict)  # what methods want kept for as long as it is held


@dataclass(frozen=True)
class StreamRun:
    """What an online method is shown of its run."""

    model: Classifier
    classes: Sequence[str]
    batch_size: int
    methods: Sequence['StreamMethod']
    # The model's logits in eval mode, for one augmented view of each sample.
    predict: Callable[[list[Sample]], Tensor]


@dataclass(frozen=True)
class Step:
    """What one optimizer step trains on."""

    new: list[Sample]
    replayed: list[Sample] = field(default_factory=list)
    mirrored: bool = False  # each image goes in a second time, flipped

    def replaying(self, samples: Sequence[Sample]) -> 'Step':
        """This step with more replayed samples."""
        return replace(self, replayed=[*self.replayed, *samples])

    @property
    def samples(self) -> list[Sample]:
        """The samples in the order of the rows of its batch."""
        return [*self.new, *self.replayed] * (2 if self.mirrored else 1)

    @property
    def is_new(self) -> list[bool]:
        """Which rows of its batch are new samples."""
        return ([True] * len(self.new) + [False] * len(self.replayed)) * (2 if self.mirrored else 1)


@dataclass(frozen=True)
class StreamBatch:
    """A step after its forward pass. Each tensor has a row for each of ``step.samples``, the new ones first."""

    step: Step
    number: int  # how many batches of the stream came before
    crops: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor


class StreamMethod:
    """The base of online methods. Every call is optional, and the global random generators are seeded for each."""

    # Only a method that says so is told where a segment ends, and the results then say so.
    uses_boundaries = False
    # True if its losses stand in for the plain cross-entropy.
    classifies = False
    # The most samples that it will hold, known once `setup` has run. The engine counts for itself as well.
    memory_size = 0

    run: StreamRun

    def configure_model(self, model: dict[str, Any]) -> None:
        """Change the model's config in place, before it is built and saved."""

    def setup(self) -> None:
        """Prepare, now that ``self.run`` is set. Raise ``InputError`` if this method cannot work with it."""

    def plan(self, steps: list[Step]) -> list[Step]:
        """The steps to take for the batch that has arrived. The first method is given one, with all of it."""
        return steps

    def before_step(self, step: Step) -> None:
        """Before each forward pass."""

    def losses(self, batch: StreamBatch) -> dict[str, Tensor]:
        """Terms to add. Each is logged as ``loss_<name>``."""
        return {}

    def observe(self, batch: StreamBatch) -> None:
        """After each step, without gradients."""

    def remember(self, arrived: list[Sample]) -> None:
        """After a batch's last step. Samples that are not kept now are gone."""

    def end_segment(self) -> None:
        """After the last batch of a segment, if ``uses_boundaries`` is set."""

    def test_head(self) -> dict[str, Tensor] | None:
        """The ``weight`` and ``bias`` to test and save with, if not those being trained. It must change nothing."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors, samples and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after ``setup`` when a run resumes."""


class SampleTracker:
    """Counts the samples that anything still refers to, so that methods need not declare their buffers."""

    def __init__(self) -> None:
        self._images: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._samples: WeakValueDictionary[int, Sample] = WeakValueDictionary()

    def track(self, sample: Sample) -> Sample:
        """Start to track a sample, and return it."""
        self._images[id(sample.image)] = sample.image
        self._samples[id(sample)] = sample
        return sample

    def count(self, tolerated: float) -> int:
        """How many images are held. Garbage is collected first if there seem to be more than ``tolerated``."""
        if len(self._images) > tolerated:
            gc.collect()  # what only garbage refers to is not held
        return len(self._images)

    def held(self) -> list[Sample]:
        """The samples that are still referred to, in the order of the stream."""
        return sorted(self._samples.values(), key=lambda sample: sample.position)

    @staticmethod
    def pack(state: Any) -> Any:
        """Replaces the samples in a state by plain values. torch.save writes a repeated image only once."""
        return tree_map_only(Sample, lambda sample: {_PACKED: sample.position, **vars(sample)}, state)

    def unpack(self, state: Any) -> Any:
        """Undo ``pack``, and track the samples that come back."""
        restored: dict[int, Sample] = {}

        def is_packed(node: Any) -> bool:
            return isinstance(node, dict) and _PACKED in node

        def restore(node: Any) -> Any:
            if not is_packed(node):
                return node
            if node[_PACKED] not in restored:
                fields = {key: value for key, value in node.items() if key != _PACKED}
                restored[node[_PACKED]] = self.track(Sample(**fields))
            return restored[node[_PACKED]]

        return tree_map(restore, state, is_leaf=is_packed)
