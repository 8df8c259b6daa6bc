"""The skeleton that both tracks train on. It only loops: hooks score, save, log and stop."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from mmengine.hooks import Hook
from torch import nn

from mmclad.config.experiment import Experiment
from mmclad.datasets.scenario import Scenario
from mmclad.engine.distributed import Ranks
from mmclad.engine.hooks import TrainerHook, shared_hooks
from mmclad.engine.method_set import check_layers_are_saved, check_loadable, stored_state
from mmclad.engine.process import to_device
from mmclad.engine.runner import ManagedRunner
from mmclad.errors import InputError, listing
from mmclad.models.building import ModelBuilder
from mmclad.runs.checkpoints import Checkpoint, CheckpointStore, read_checkpoint
from mmclad.runs.folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)
JOINT = 'joint'  # the name of the one row of joint training


class Clock:
    """Goes on from the seconds and the laps of a checkpoint."""

    def __init__(self, seconds: float, times: list[dict[str, float]]) -> None:
        self.times = times  # for each row, the seconds of each activity
        self._began_at = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        """Since the run began, without the time that it stood still."""
        return time.monotonic() - self._began_at

    def lap(self, row: int, activity: str) -> None:
        """Book the time since the last lap."""
        self.times += [{} for _ in range(row + 1 - len(self.times))]
        booked = sum(seconds for activities in self.times for seconds in activities.values())
        self.times[row][activity] = self.times[row].get(activity, 0) + self.seconds - booked


class Plan(ABC):
    """What a run trains on and is scored on, with all of that checked. Only a plan knows what kind of run it is."""

    scenario: Scenario
    rows: list[str]  # of the score matrix: one for each thing that is learned in turn
    parent_id: str | None = None  # of the run that this one goes on from

    @property
    def learned(self) -> list[str]:
        """The names that the final model is said to have learned."""
        return self.rows

    @abstractmethod
    def new_record(self, world_size: int) -> RunRecord:
        """The record of a run that starts afresh."""


def newest_checkpoint(folder: RunFolder, store: CheckpointStore, ranks: Ranks) -> Checkpoint | None:
    """The newest checkpoint that is whole, the same on all ranks. None if the run has not begun."""
    with ranks.sharing_errors():
        newest = store.newest_whole() if ranks.is_main else None
        if ranks.is_main and newest is None and folder.has_progress:
            raise InputError(f'{folder.path} has a model but no checkpoint to go on from. Choose another --work-dir.')
    if (newest := ranks.gather(newest)[0]) is None:
        return None
    logger.info('Resuming from %s.', newest)
    with ranks.sharing_errors():
        return read_checkpoint(newest)


def resumed_record(folder: RunFolder, plan: Plan, resumed: Checkpoint) -> RunRecord:
    """The run's record with this resume noted, if its labels and its parent are still the same."""
    record = folder.read_record()
    if changed := plan.scenario.changed_since(record.annotation_hashes):
        raise InputError(
            f'Cannot resume {folder.path}, since {listing(changed)} changed. Restore it, or start a new run.'
        )
    if record.parent != plan.parent_id:
        raise InputError(f'Cannot resume {folder.path}, which was started from another run than this.')
    record.resumed_from.append([resumed.task, resumed.step])
    return record


TrackPlan = TypeVar('TrackPlan', bound=Plan)


class Trainer(ABC, Generic[TrackPlan]):
    """Takes a model through the tasks of a plan, fresh or resumed. A track fills in the abstract methods."""

    plan: TrackPlan
    model: Any
    methods: list[Any]

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        """``experiment`` has the model as it will be built and saved."""
        self.experiment = experiment
        self.settings = experiment.settings
        self.ranks = ranks
        self.builder = ModelBuilder.of(experiment)
        self.folder = RunFolder(self.settings.work_dir)
        self.checkpoints = CheckpointStore(self.folder.checkpoints, self.settings.checkpoint.keep)
        self.runner: ManagedRunner | None = None  # while one is training
        self.is_saved = True  # whether the newest checkpoint has every step
        self.results: dict[str, Any] = {}

    def train(self) -> dict[str, Any]:
        """Train to the end, and return the results."""
        self.prepare()
        self.ranks.on_main(lambda: self.folder.begin(self.experiment, self.record))
        self.hooks = [*self.track_hooks(), *shared_hooks(self)]
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.around_tasks())
            self.train_tasks()
            self.call_hook('after_last_task')
        return self.results

    def prepare(self) -> None:
        """Refuse all that can be refused before the first step, and load the model and the methods' state."""
        resumed = newest_checkpoint(self.folder, self.checkpoints, self.ranks)
        with self.ranks.sharing_errors():
            self.plan = self.make_plan(resumed)
            if resumed:
                self.record = resumed_record(self.folder, self.plan, resumed)
                self.start = resumed
            else:
                self.record = self.plan.new_record(self.ranks.world_size)
                self.start = self.first_checkpoint()
        with self.ranks.sharing_errors():
            self.restore(self.start)
        check_loadable(self.methods, self.method_states())
        # The model and the methods have their copies now.
        self.start.state_dict = {}
        self.start.methods = []
        self.task = self.start.task
        self.scores = self.start.scores
        self.clock = Clock(self.start.seconds, self.start.times)

    def run_steps(self, learner: nn.Module, loader: Any, loop: dict[str, Any], hooks: Sequence[Hook] = ()) -> None:
        """Let a new Runner train to the end of a loop, with our hooks and these."""
        with self.ranks.sharing_errors():
            check_layers_are_saved(self.methods)
        config = self.experiment.config
        amp = self.experiment.uses_amp
        self.runner = ManagedRunner(config, learner, loader, loop, self.ranks, amp, self.settings.tuning)
        self.runner.train_from(self.start.training, [*self.hooks, *hooks])
        self.runner = None
        self.start.training = {}

    def end_task(self) -> None:
        """Finish, score and save the task whose last step has been made."""
        self.call_hook('after_task')
        self.score_row()

    def score_row(self) -> None:
        """Score and save the model as it stands, and move on to the next row."""
        self.clock.lap(self.task, 'training')
        self.call_hook('score_task')
        self.clock.lap(self.task, 'scoring')
        self.task += 1
        self.call_hook('between_tasks')

    def call_hook(self, name: str, *arguments: Any) -> None:
        """Make one call of ``TrainerHook`` on every hook."""
        for hook in self.hooks:
            getattr(hook, name)(*arguments)

    def on_images(self, status: str, is_counted: bool = True) -> Callable[[int], None]:
        """What a pass over images calls as it goes. Only counted passes move the progress bar."""
        return lambda count: self.call_hook('after_images', count * is_counted, status)

    def to_device(self, model: nn.Module) -> Any:
        """Move a model to this rank's device, with the fast paths that the config asks for."""
        return to_device(model, self.ranks, self.experiment.uses_amp, self.settings.tuning)

    @property
    def title(self) -> str:
        """The current task, as the progress bar and the log name it."""
        task = min(self.task, len(self.plan.rows) - 1)
        return f'{self.plan.rows[task]} ({task + 1}/{len(self.plan.rows)})'

    @property
    def earlier_steps(self) -> int:
        """The steps that came before the current Runner's, so that all tasks log to one axis."""
        return 0

    def first_checkpoint(self) -> Checkpoint:
        """Where a fresh run starts."""
        return Checkpoint()

    def method_states(self) -> list[dict[str, Any]]:
        """For a checkpoint: the state of each method."""
        return [stored_state(method, method.state_dict()) for method in self.methods]

    def final_model(self) -> nn.Module:
        """What goes into ``model.pth``."""
        return self.model

    @abstractmethod
    def track_hooks(self) -> list[TrainerHook]:
        """The hooks that every run of this track has, in the order in which they are called."""

    @abstractmethod
    def make_plan(self, resumed: Checkpoint | None) -> TrackPlan:
        """Read and check the data that is still needed."""

    @abstractmethod
    def restore(self, start: Checkpoint) -> None:
        """Build ``self.model`` and set the methods up, as they were at ``start``."""

    @abstractmethod
    def train_tasks(self) -> None:
        """Call ``run_steps``, and ``end_task`` after each task."""

    @abstractmethod
    def training_state(self) -> tuple[int, dict[str, Any]]:
        """For a checkpoint: the step within the task, and the state of the optimizer, schedulers and hooks."""

    @abstractmethod
    def progress(self) -> tuple[float, float]:
        """The work that was done at ``self.start``, and all work, in scored images."""
