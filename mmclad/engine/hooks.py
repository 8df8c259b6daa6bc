"""The calls that a trainer makes on its hooks, and the hooks that both tracks use."""

import logging
import math
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import UTC, datetime
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from mmengine.hooks import Hook
from mmengine.registry import VISUALIZERS
from mmengine.visualization import BaseVisBackend, MLflowVisBackend, Visualizer

from mmclad.engine.method_set import check_loadable
from mmclad.engine.runner import ManagedRunner
from mmclad.errors import MmcladError, StoppedBySignal, as_input_error, full_disk
from mmclad.logs import ProgressBar
from mmclad.models.weights import cpu_state, pinned
from mmclad.runs import trackers
from mmclad.runs.checkpoints import Checkpoint, write_model
from mmclad.runs.results import versions
from mmclad.runs.run import FinishedRun
from mmclad.signals import handling_signals
from mmclad.speedups.switches import gains_from_amp

if TYPE_CHECKING:
    from mmclad.engine.trainer import Trainer

logger = logging.getLogger(__name__)

# What a trained image costs, in scored images. The time left is only as right as this.
TRAINING_COST = 2
TrackTrainer = TypeVar('TrackTrainer', bound='Trainer')
_MLFLOW_VARIABLES = ('MLFLOW_TRACKING_URI', 'MLFLOW_EXPERIMENT_ID')


class TrainerHook(Hook, Generic[TrackTrainer]):
    """An MMEngine hook that lives for the whole run. It gets each Runner's calls, and these too, on every rank."""

    priority = 'LOWEST'

    def __init__(self, trainer: TrackTrainer) -> None:
        self.trainer = trainer

    def around_tasks(self) -> AbstractContextManager[Any]:
        """Entered before the first task, and left when the run ends or fails."""
        return nullcontext()

    def inherit(self, parent: FinishedRun) -> None:
        """When an update starts, before its parent's model is scored."""

    def before_task(self) -> None:
        """Before a task's Runner is made, also when the task is resumed. A stream never calls it."""

    def after_step(self, runner: ManagedRunner) -> None:
        """After an optimizer step, once the schedulers have moved, so that a checkpoint would be whole."""

    def after_task(self) -> None:
        """After a task's last step."""

    def score_task(self) -> None:
        """After that, when the weights are final."""

    def between_tasks(self) -> None:
        """After that, when ``trainer.task`` has moved on."""

    def after_last_task(self) -> None:
        """When all tasks are saved. Hooks add to ``trainer.results`` here."""

    def after_images(self, count: int, status: str) -> None:
        """During a pass that does not train, after each round of batches."""

    def after_scores(self, scores: dict[str, float], step: int) -> None:
        """When a hook has scored the model, at a step of the current task's Runner."""

    def before_stop(self) -> None:
        """After a step, when a signal is about to end the run."""

    def after_checkpoint(self) -> None:
        """When a checkpoint has been written, and the oldest one deleted."""


def shared_hooks(trainer: 'Trainer') -> list[TrainerHook]:
    """They come after the track's, so that a checkpoint has what those did, and the results are written last."""
    kinds = (ScalarLogHook, ProgressHook, RunCheckpointHook, StopSignalHook, ResultsHook)
    return [kind(trainer) for kind in kinds]


class RunCheckpointHook(TrainerHook['Trainer']):
    """Saves all that an exact resume needs: as often as the config says, at a task's end, and before a stop."""

    def __init__(self, trainer: 'Trainer') -> None:
        super().__init__(trainer)
        self._every = trainer.settings.checkpoint
        self._saved_at = time.monotonic()

    def after_train_iter(self, runner: ManagedRunner, *args: Any, **kwargs: Any) -> None:
        self.trainer.is_saved = False

    def after_step(self, runner: ManagedRunner) -> None:
        is_late = time.monotonic() - self._saved_at >= 60 * (self._every.every_minutes or math.inf)
        is_due = self._every.every_steps is not None and runner.iter % self._every.every_steps == 0
        # Saving at the last step means that a stop during scoring loses no training.
        if any(self.trainer.ranks.gather(is_late)) or is_due or runner.iter == runner.max_iters:
            self._save_new_steps()

    def before_stop(self) -> None:
        self._save_new_steps()

    def between_tasks(self) -> None:
        self._save()

    def _save_new_steps(self) -> None:
        if not self.trainer.is_saved:
            self._save()

    def _save(self) -> None:
        trainer = self.trainer
        methods = trainer.method_states()  # on every rank, since a method may gather its state from all
        with trainer.ranks.sharing_errors():
            if trainer.ranks.is_main:
                check_loadable(trainer.methods, methods)
                step, training = trainer.training_state()
                progress = trainer.task, step, trainer.scores, trainer.clock.seconds, trainer.clock.times
                trainer.checkpoints.save(Checkpoint(*progress, cpu_state(trainer.model), training, methods))
        trainer.is_saved = True
        self._saved_at = time.monotonic()
        trainer.call_hook('after_checkpoint')


class ProgressHook(TrainerHook['Trainer']):
    """Shows one bar for the whole run, with the task, the step and the recent loss."""

    def around_tasks(self) -> AbstractContextManager[ProgressBar]:
        done, total = self.trainer.progress()
        self._bar = ProgressBar(total, done, visible=self.trainer.ranks.is_main)
        return closing(self._bar)

    def before_train(self, runner: ManagedRunner) -> None:
        self._bar.set_total(self.trainer.progress()[1])  # replay can lengthen a task

    def after_step(self, runner: ManagedRunner) -> None:
        loss = runner.message_hub.get_scalar('train/loss').mean(20)
        status = f'{self.trainer.title}: step {runner.iter}/{runner.max_iters}, loss {loss:.3f}'
        self._bar.advance(TRAINING_COST * self.trainer.settings.train_dataloader.batch_size, status)

    def after_images(self, count: int, status: str) -> None:
        self._bar.advance(count, status)


class ResultsHook(TrainerHook['Trainer']):
    """Adds the facts of the run to its results, and writes them with the final model."""

    def after_last_task(self) -> None:
        trainer = self.trainer
        settings = trainer.settings
        record = trainer.record
        trainer.results['run'] = dict(
            id=record.id,
            date=datetime.now(UTC).isoformat(timespec='seconds'),
            seed=settings.seed,
            limit=settings.limit,
            amp=trainer.experiment.uses_amp and gains_from_amp(trainer.ranks.device),
            device=trainer.ranks.device.type,
            world_size=trainer.ranks.world_size,
            steps=record.steps,
            resumed_from=record.resumed_from,
            first_task_from=settings.first_task_from,
            parent=record.parent,
            imported=settings.imported,
            public_model=settings.public_model,
            seconds=trainer.clock.seconds,
            times=trainer.clock.times,
            versions=versions(),
            weights=self._first_weights(),
            annotation_hashes=record.annotation_hashes,
        )
        trainer.ranks.on_main(self._write)

    def _first_weights(self) -> list[str]:
        """Where the run's first weights came from. An address on the Hub names the commit."""
        settings = self.trainer.settings
        if settings.parent or settings.imported:
            return []
        return list(map(pinned, self.trainer.builder.weight_sources()))

    def _write(self) -> None:
        trainer = self.trainer
        classes = trainer.settings.scenario.classes
        write_model(trainer.folder.model, trainer.final_model(), classes, trainer.plan.learned)
        trainer.folder.share_final_model(len(trainer.plan.rows) - 1)
        trainer.folder.write_results(trainer.results)  # only now, since it marks the run as finished
        trainer.checkpoints.clear()


class ScalarLogHook(TrainerHook['Trainer']):
    """Keeps TensorBoard, W&B, MLflow or the JSON log open on the first rank, and passes losses and scores on to it."""

    _relay: '_Relay | None' = None

    @contextmanager
    def around_tasks(self) -> Iterator[None]:
        with self.trainer.ranks.sharing_errors():
            if self.trainer.ranks.is_main:
                self._relay = _Relay(self._open(), self.trainer)
        if self._relay is None:
            yield
        else:
            with closing(self._relay.experiment):
                yield

    def before_run(self, runner: ManagedRunner) -> None:
        if self._relay:
            runner.visualizer._vis_backends['run'] = self._relay

    def after_scores(self, scores: dict[str, float], step: int) -> None:
        if self._relay:
            self._relay.add_scalars(scores, step)

    def _open(self) -> Visualizer:
        trainer = self.trainer
        folder = trainer.folder
        config = trainer.experiment.section('visualizer')
        for backend in config.vis_backends:
            if backend.get('type') == trackers.WANDB:
                backend['init_kwargs'] = trackers.wandb_arguments(backend, folder, trainer.record.id)
                # MMEngine gives W&B no step, so its charts would count log lines.
                backend.setdefault('define_metric_cfg', [dict(name='*', step_metric='iter')])
            elif backend.get('type') == trackers.MLFLOW:
                backend.update(trackers.mlflow_arguments(backend, folder), type=_MLflowRun, run_id=trainer.record.id)
                backend.setdefault('name', trackers.MLFLOW)
                backend.setdefault('run_name', folder.path.absolute().name)
        with as_input_error('visualizer'):
            visualizer = VISUALIZERS.build(dict(config, name=uuid.uuid4().hex, save_dir=str(folder.logs)))
            backends = visualizer._vis_backends
            backends.update({name: _Optional(name, backend) for name, backend in backends.items()})
            visualizer.add_config(trainer.experiment.as_config())
        for tracker in trainer.experiment.config.visualizer.vis_backends:
            trackers.trust(tracker)
        return visualizer


class _Optional(BaseVisBackend):
    """A back end that the run goes on without once it fails, since a run is worth more than its charts."""

    def __init__(self, name: str, backend: BaseVisBackend) -> None:
        super().__init__(save_dir='')
        self._name = name
        self._backend = backend
        self._has_failed = False

    @property
    def experiment(self) -> Any:
        return self._backend.experiment

    def _init_env(self) -> None: ...

    def add_config(self, *args: Any, **kwargs: Any) -> None:
        self._send(self._backend.add_config, *args, **kwargs)

    def add_scalars(self, *args: Any, **kwargs: Any) -> None:
        self._send(self._backend.add_scalars, *args, **kwargs)

    def add_image(self, *args: Any, **kwargs: Any) -> None:
        self._send(self._backend.add_image, *args, **kwargs)

    def close(self) -> None:
        with self._warning_of_failure():
            self._backend.close()

    def _send(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._has_failed:
            with self._warning_of_failure():
                method(*args, **kwargs)

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A package that is missing shows before the first step, and a full disk would stop the run anyway.
            if isinstance(error, ImportError | MmcladError) or full_disk(error):
                raise
            if not self._has_failed:
                kind = type(error).__name__
                logger.warning('%s failed, and the run goes on without it (%s: %s).', self._name, kind, error)
            self._has_failed = True


class _MLflowRun(MLflowVisBackend):
    """MMEngine's back end, with one MLflow run across resumes, and valid names."""

    def __init__(
        self,
        save_dir: str,
        run_id: str,
        run_name: str,
        tags: dict[str, Any] | None = None,
        params: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        # MMEngine would upload every JSON file of the run, and those hold the user's labels.
        arguments.setdefault('artifact_suffix', ('results.json',))
        super().__init__(save_dir, **arguments)
        self._run_id = run_id
        self._start = dict(run_name=run_name, tags={**(tags or {}), trackers.MLFLOW_RUN_TAG: run_id})
        self._own_params = params or {}
        self._has_started = False
        self._variables = {name: os.environ.get(name) for name in _MLFLOW_VARIABLES}

    def _init_env(self) -> None:
        os.environ.setdefault('MLFLOW_DISABLE_TELEMETRY', 'true')
        super()._init_env()
        wanted = f"tags.{trackers.MLFLOW_RUN_TAG} = '{self._run_id}'"
        earlier = self._mlflow.search_runs(filter_string=wanted, output_format='list')
        start = dict(run_id=earlier[0].info.run_id) if earlier else self._start
        self._mlflow.start_run(**start)
        self._has_started = True
        if earlier:
            self._tracked_config_keys = ()  # a parameter cannot be logged again with another value
        else:
            self._mlflow.log_params(self._own_params)

    def add_scalars(self, scalar_dict: dict[str, Any], step: int = 0, file_path: str | None = None, **_: Any) -> None:
        super().add_scalars(trackers.with_mlflow_names(scalar_dict), step)

    def _flatten(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return trackers.with_mlflow_names(super()._flatten(*args, **kwargs))

    def close(self) -> None:
        """MLflow keeps its store and experiment in the environment, where the next run would find them."""
        try:
            if self._has_started:  # any other active run is the caller's
                super().close()
        except Exception:
            self._mlflow.end_run('FAILED')  # or the next run in this process could not start its own
            raise
        finally:
            for name, value in self._variables.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value


class _Relay(BaseVisBackend):
    """What a Runner logs to. A Runner closes it at its end, which leaves the run's back ends open."""

    def __init__(self, visualizer: Visualizer, trainer: 'Trainer') -> None:
        super().__init__(save_dir='')
        self._visualizer = visualizer
        self._trainer = trainer

    @property
    def experiment(self) -> Visualizer:
        return self._visualizer

    def _init_env(self) -> None: ...

    def add_scalar(self, name: str, value: float, step: int = 0, **kwargs: Any) -> None:
        self.add_scalars({name: value}, step)

    def add_scalars(
        self, scalar_dict: dict[str, Any], step: int = 0, file_path: str | None = None, **kwargs: Any
    ) -> None:
        step += self._trainer.earlier_steps
        self._visualizer.add_scalars({**scalar_dict, 'iter': step, 'task': self._trainer.task}, step)

    def add_image(self, name: str, image: np.ndarray, step: int = 0, **kwargs: Any) -> None:
        self._visualizer.add_image(name, image, step + self._trainer.earlier_steps)


class StopSignalHook(TrainerHook['Trainer']):
    """Notes a signal to any rank, and stops all ranks after the current step, or at once if nothing is unsaved."""

    _received = 0

    def around_tasks(self) -> AbstractContextManager[None]:
        return handling_signals([signal.SIGHUP, signal.SIGINT, signal.SIGTERM], self._note)

    def before_task(self) -> None:
        self._stop_if_asked()

    def after_step(self, runner: ManagedRunner) -> None:
        self._stop_if_asked()

    def after_images(self, count: int, status: str) -> None:
        if self.trainer.is_saved:
            self._stop_if_asked()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number

    def _stop_if_asked(self) -> None:
        if number := max(self.trainer.ranks.gather(self._received)):
            self.trainer.call_hook('before_stop')
            stop = StoppedBySignal(number, f'Stopped by {signal.Signals(number).name}. Go on with --resume.')
            stop.is_echo = not self.trainer.ranks.is_main
            raise stop
