"""Makes the calls of docs/extending.md on a run's methods."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmclad.detection.method_tasks import TaskMaker
from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.hooks import TrainerHook
from mmclad.engine.method_set import check_loadable, restore_state, seeded, stored_state
from mmclad.engine.runner import ManagedRunner
from mmclad.errors import InputError
from mmclad.methods import Method, Task
from mmclad.registry import HOOKS
from mmclad.runs.folder import RunFolder
from mmclad.runs.weights import read_method_states, write_method_states

logger = logging.getLogger(__name__)


@HOOKS.register_module()
class MethodsHook(TrainerHook[DetectionTrainer]):
    """Drives the methods around each task and step. Their losses go through ``DetectionLearner``."""

    _tidied_before = 0  # the index of a task

    def before_task(self) -> None:
        trainer = self.trainer
        if trainer.stage.inherits_from:
            self._inherit(trainer.stage.inherits_from)
            return
        if trainer.first_step == 0:
            for method, task in self._with_tasks('start', 'preparing'):
                method.start_task(task)
        data = trainer.stage.data
        with trainer.ranks.sharing_errors():
            for method in self._seeded('data'):
                data = method.training_data(data)
            if not (data.frames or data.replayed):
                if not data.unlabelled_per_batch:
                    raise InputError(f'"{trainer.stage.name}" has no labelled image, and no MeanTeacher to label any.')
                logger.warning('No labelled image holds the model to what it knew, so the gate may well fail.')
                data = replace(data, unlabelled_per_batch=trainer.settings.train_dataloader.batch_size, burn_in=0)
        trainer.stage = trainer.plan.schedule.with_data(trainer.stage, data)
        sizes = len(data.frames), len(data.replayed), len(data.unlabelled), trainer.first_step + 1
        logger.debug('%s: %d images and %d to replay, %d unlabelled, from step %d', trainer.title, *sizes)

    def after_step(self, runner: ManagedRunner) -> None:
        for method in self._seeded('step', runner.iter):
            method.after_step(runner.iter, runner.max_iters)

    def after_task(self) -> None:
        if not self.trainer.stage.inherits_from:
            for method, task in self._with_tasks('end', 'remembering'):
                method.end_task(task)

    def after_checkpoint(self) -> None:
        self.trainer.ranks.on_main(self._tidy_if_safe)

    def after_last_task(self) -> None:
        trainer, held_out = self.trainer, self._task_maker('finishing').held_out()
        rows = {name: row for method in self._seeded('rows') for name, row in method.extra_rows(held_out).items()}
        trainer.results['extra_rows'] = rows
        bequests = [stored_state(method, method.bequest()) for method in self._seeded('bequest')]
        trainer.ranks.on_main(lambda: check_loadable(trainer.methods, bequests))
        states = [(type(method).__name__, state) for method, state in zip(trainer.methods, bequests, strict=True)]
        trainer.ranks.on_main(lambda: write_method_states(trainer.folder.methods, states))
        trainer.ranks.on_main(self._tidy)

    def _tidy_if_safe(self) -> None:
        """A resume may fall back to any kept checkpoint, and would need the files that its state lists."""
        if self._tidied_before < self.trainer.task == self.trainer.checkpoints.oldest_task():
            self._tidy()

    def _tidy(self) -> None:
        self._tidied_before = self.trainer.task
        for method in self.trainer.methods:
            method.tidy()

    def _inherit(self, parent: RunFolder) -> None:
        """The n-th method of a type takes over from the parent's n-th. One that the parent lacked starts empty."""
        states = read_method_states(parent.methods)
        for method in self._seeded('inherit'):
            names = [name for name, _ in states]
            name = type(method).__name__
            stored = states.pop(names.index(name))[1] if name in names else {}
            restore_state(method, stored, lambda state, method=method: method.inherit(state, parent.path))  # type: ignore[misc]

    def _with_tasks(self, call: str, status: str) -> Iterator[tuple[Method, Task]]:
        trainer, maker = self.trainer, self._task_maker(f'{self.trainer.title}: {status}')
        for method, seed in seeded(trainer.methods, trainer.settings.seed, call, trainer.task):
            yield method, maker.task(trainer.stage, trainer.plan, np.random.default_rng(seed))

    def _seeded(self, *place: int | str) -> Iterator[Method]:
        trainer = self.trainer
        return (method for method, _ in seeded(trainer.methods, trainer.settings.seed, *place, trainer.task))

    def _task_maker(self, status: str) -> TaskMaker:
        trainer, on_images = self.trainer, self.trainer.on_images(status, is_counted=False)
        return TaskMaker(trainer.model, trainer.scorer, trainer.train_pipeline, trainer.settings.seed, on_images)
