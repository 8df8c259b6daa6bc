"""What a method is, and what the engine shows it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from pydantic import Field
from torch import Tensor

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame
from mmclad.datasets.samplers import Images, TrainingData

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class RunContext:
    """What a method is shown of its run."""

    detector: BaseDetector  # another object after its heads have grown
    classes: Sequence[str]
    batch_size: int
    folder: Path
    methods: Sequence['Method']
    # Calls a function on the first rank alone, while the others wait. For writing files.
    on_main: Callable[[Callable[[], None]], None]
    can_ignore: bool = True  # whether the loss leaves out `ignored_instances`, which are otherwise painted over
    keeps_images: bool = True  # False under --no-images, which also forbids storing what is computed from an image


@dataclass(frozen=True)
class Domain:
    """A domain's images, and passes of the detector over them. Ranks share the work, and each gets the whole result."""

    name: str
    frames: Sequence[Frame]
    # Takes a function from preprocessed images to a vector for each, and gives a row for each of the frames.
    describe: Callable[[Callable[[Tensor], Tensor]], np.ndarray]
    detect: Callable[[Sequence[Frame]], list[Boxes]]  # what the detector finds in each


@dataclass(frozen=True)
class HeldOut(Domain):
    """The scored images of a domain."""

    score: Callable[[], float | None]  # as in the matrix


@dataclass(frozen=True)
class Task(Domain):
    """The training images of the task in progress."""

    index: int
    random: np.random.Generator  # draws the same on all ranks, and after a resume
    old_classes: int  # how many of the run's classes the detector had before this task
    new_classes: int
    labelled: Sequence[int]  # the labels that its frames have. Objects of other classes may be there too
    # Gives at most so many of the frames as in training: preprocessed, one a batch, and the same on every rank.
    batches: Callable[[int], Iterator['Batch']]
    # Its frames without labels, and some of them as in training. With only these, `frames` is empty, and `describe`
    # takes a sample of these.
    unlabelled: Sequence[Frame] = ()
    unlabelled_batches: Callable[[int], Iterator['Batch']] = lambda count: iter(())
    steps: int = 0  # by its end, those that it has taken


@dataclass(frozen=True)
class Batch:
    """The part of a step's global batch that this rank has in this pass."""

    inputs: Tensor
    samples: Sequence[DetDataSample]
    step_size: int
    step_replayed: int

    @classmethod
    def of_samples(cls, inputs: Tensor, samples: Sequence[DetDataSample]) -> 'Batch':
        """Without the counts that a ``ReplayBatchSampler`` adds, the samples are taken to be the whole step."""
        first = samples[0]
        replayed = sum(sample.get('replayed', False) for sample in samples)
        return cls(inputs, samples, first.get('step_size', len(samples)), first.get('step_replayed', replayed))

    def indices(self, images: Images) -> list[int]:
        """Where the new, the replayed or all images stand in ``inputs`` and ``samples``."""
        kinds = ['replayed' if sample.get('replayed') else 'new' for sample in self.samples]
        return [index for index, kind in enumerate(kinds) if images in (kind, 'all')]

    @property
    def unlabelled(self) -> list[int]:
        """Where the images without labels stand. They count as new."""
        return [index for index, sample in enumerate(self.samples) if sample.get('unlabelled')]

    def mean(self, values: Tensor, images: Images) -> Tensor:
        """Given a value for each of ``indices(images)``, the loss that averages them over the whole step.

        Ranks and passes hold different numbers of those images, and their losses are averaged with equal weight.
        """
        count = dict(all=self.step_size, replayed=self.step_replayed, new=self.step_size - self.step_replayed)[images]
        return values.sum() * self.step_size / (len(self.samples) * max(count, 1))


class Method:
    """The base of continual methods. One lives for a whole run, and every call is optional."""

    # True if the first task trains as it would without this method, so that another run's can stand in for it.
    idle_in_first_task = False
    # The most training images that it keeps, for the challenge's rules.
    memory_size = 0
    # False if it cannot go on after the heads have grown.
    learns_new_classes = True
    # True if it learns from a task's unlabelled frames.
    uses_unlabelled = False

    run: RunContext

    def configure_model(self, model: dict[str, Any]) -> None:
        """Change the model's config in place, before it is built and saved. A second call must change nothing."""

    def setup(self) -> None:
        """Prepare, now that ``self.run`` is set. Raise ``InputError`` if this method cannot work with its detector."""

    def start_task(self, task: Task) -> None:
        """Before DDP and the optimizer exist, so it may reshape the detector. Not repeated by a resume in mid-task."""

    def training_data(self, data: TrainingData) -> TrainingData:
        """Change what a task trains on, such as by adding frames to replay. Also called when the task is resumed."""
        return data

    def prepare(self, batch: Batch) -> None:
        """Change the batch's images or labels in place, before the detector sees them."""

    def watch(self) -> AbstractContextManager[Any]:
        """Entered around each forward pass of the detector."""
        return nullcontext()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Terms to add after that pass. Each is logged as ``loss_<name>``."""
        return {}

    def after_step(self, step: int, steps: int) -> None:
        """The optimizer has made ``step`` of the task's ``steps``, and nothing of it is saved yet."""

    def end_task(self, task: Task) -> None:
        """After a task's last step, and before it is scored."""

    def tidy(self) -> None:
        """Delete files that only earlier states need. Called on the first rank, once no kept checkpoint has those."""

    def extra_rows(self, held_out: Sequence[HeldOut]) -> dict[str, list[float | None]]:
        """Further figures about the final detector, each with a value for every scored domain."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for checkpoints. The first rank's are saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after ``setup`` when a run resumes."""

    def bequest(self) -> dict[str, Any]:
        """The state that an update of the finished run will start from. The first rank's is saved."""
        return self.state_dict()

    def inherit(self, state: dict[str, Any], parent: Path) -> None:
        """An update starts, with the parent's weights. ``state`` is empty if the parent did not have this method."""
        if state:
            self.load_state_dict(state)
