"""Sends every task's scalars to the config's visualizer back ends, as one run on one step axis."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import VISUALIZERS
from mmengine.visualization import BaseVisBackend, MLflowVisBackend, Visualizer

from mmclad.engine.hooks.base import TrainerHook
from mmclad.engine.runner import ManagedRunner
from mmclad.engine.trainer import Trainer
from mmclad.errors import as_input_error
from mmclad.registry import HOOKS

_MLFLOW_VARIABLES = ('MLFLOW_TRACKING_URI', 'MLFLOW_EXPERIMENT_ID')


@HOOKS.register_module()
class ScalarLogHook(TrainerHook[Trainer]):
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
        trainer, folder = self.trainer, self.trainer.folder
        config = trainer.experiment.section('visualizer')
        for backend in config.vis_backends:
            if backend.get('type') == 'WandbVisBackend':
                # The id makes a resumed run the same W&B run.
                ours = dict(id=trainer.record.id, name=folder.path.absolute().name, resume='allow')
                backend['init_kwargs'] = dict(ours, allow_val_change=True) | dict(backend.get('init_kwargs') or {})
                # MMEngine gives W&B no step, so its charts would count log lines.
                backend.setdefault('define_metric_cfg', [dict(name='*', step_metric='iter')])
            elif backend.get('type') == 'MLflowVisBackend':
                backend.update(type=_MLflowRun, run_id=trainer.record.id)
                backend.setdefault('run_name', folder.path.absolute().name)
        with as_input_error('visualizer'):
            visualizer = VISUALIZERS.build(dict(config, name=uuid.uuid4().hex, save_dir=str(folder.logs)))
            visualizer.add_config(trainer.experiment.as_config())
        return visualizer


class _MLflowRun(MLflowVisBackend):
    """MMEngine's back end, with one MLflow run across resumes, a store that MLflow still takes, and valid names."""

    def __init__(
        self,
        save_dir: str,
        run_id: str,
        run_name: str,
        tags: dict[str, Any] | None = None,
        params: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        if not (address := arguments.get('tracking_uri') or os.environ.get('MLFLOW_TRACKING_URI')):
            folder = Path(save_dir).absolute()
            address = f'sqlite:///{folder / "mlflow.db"}'
            arguments.setdefault('exp_name', 'mmclad')  # the default one keeps its files in the current folder
            arguments.setdefault('artifact_location', (folder / 'artifacts').as_uri())
        # MMEngine would upload every JSON file of the run, and those hold the user's labels.
        arguments.setdefault('artifact_suffix', ('results.json',))
        super().__init__(save_dir, **(arguments | dict(tracking_uri=address)))
        self._run_id = run_id
        self._start = dict(run_name=run_name, tags={**(tags or {}), 'mmclad_run': run_id})
        self._own_params = params or {}
        self._variables = {name: os.environ.get(name) for name in _MLFLOW_VARIABLES}

    def _init_env(self) -> None:
        os.environ.setdefault('MLFLOW_DISABLE_TELEMETRY', 'true')
        super()._init_env()
        earlier = self._mlflow.search_runs(filter_string=f"tags.mmclad_run = '{self._run_id}'", output_format='list')
        if earlier:
            self._mlflow.start_run(earlier[0].info.run_id)
            self._tracked_config_keys = ()  # a parameter cannot be logged again with another value
        else:
            self._mlflow.start_run(**self._start)
            self._mlflow.log_params(self._own_params)

    def add_scalars(self, scalar_dict: dict[str, Any], step: int = 0, file_path: str | None = None, **_: Any) -> None:
        super().add_scalars(_with_valid_names(scalar_dict), step)

    def _flatten(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return _with_valid_names(super()._flatten(*args, **kwargs))

    def close(self) -> None:
        """MLflow keeps its store and experiment in the environment, where the next run would find them."""
        super().close()
        for name, value in self._variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _with_valid_names(values: dict[str, Any]) -> dict[str, Any]:
    """The names of classes and domains are the user's, and MLflow refuses most signs."""
    return {re.sub(r'[^\w ./-]', '_', str(name)): value for name, value in values.items()}


class _Relay(BaseVisBackend):
    """What a Runner logs to. A Runner closes it at its end, which leaves the run's back ends open."""

    def __init__(self, visualizer: Visualizer, trainer: Trainer) -> None:
        super().__init__(save_dir='')
        self._visualizer, self._trainer = visualizer, trainer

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
