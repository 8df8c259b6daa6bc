"""Sends an update's verdict to the trackers that its training logged to."""

import json
import logging
import os
from contextlib import closing

from mmclad.errors import MmcladError
from mmclad.gate.verdict import Verdict
from mmclad.runs import trackers
from mmclad.runs.run import FinishedRun
from mmclad.runs.trackers import Tracker

logger = logging.getLogger(__name__)

_OUTCOME = 'gate/verdict'


def log_verdict(run: FinishedRun, verdict: Verdict) -> None:
    """Add the verdict to the run in each tracker, at its last step. A tracker that fails gives only a warning."""
    for tracker in run.stored_experiment.config.visualizer.vis_backends:
        kind = tracker.get('type')
        if kind not in _WRITERS:
            continue
        if not trackers.is_trusted(tracker):
            logger.info("The verdict is not sent to the run's %s, since you have not trained with that here.", kind)
            continue
        try:
            _WRITERS[kind](tracker, run, verdict)
        except Exception as error:
            logger.warning(
                '%s did not get the verdict (%s: %s). To send it again, run: mmclad gate %s',
                kind,
                type(error).__name__,
                error,
                run.path,
            )


def _scalars(verdict: Verdict) -> dict[str, float]:
    """Whether it passed, and each domain's and class's score and change. A domain may have old and new footage."""
    scalars = {'gate/passed': float(verdict.passed)}
    for line in verdict.lines:
        gap = line.since_parent
        if gap.other is not None and gap.difference is not None:
            subject = '/'.join(filter(None, ('gate', line.footage, line.domain, line.name)))
            scalars[f'{subject}/{verdict.metric}'] = gap.other
            scalars[f'{subject}/change'] = gap.difference
    return scalars


def _last_step(run: FinishedRun) -> int:
    return sum(run.record.steps)


def _to_json_log(tracker: Tracker, run: FinishedRun, verdict: Verdict) -> None:
    """Every run has this log, and MMEngine's back end would import torch for one line."""
    path = trackers.save_dir(tracker, run.folder) / tracker.get('scalar_save_file', 'scalars.json')
    step = _last_step(run)
    line = {**_scalars(verdict), _OUTCOME: verdict.outcome, 'iter': step, 'task': run.last_row, 'step': step}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open('a', encoding='utf-8') as file:
        file.write(f'{json.dumps(line)}\n')


def _to_tensorboard(tracker: Tracker, run: FinishedRun, verdict: Verdict) -> None:
    from mmengine.visualization import TensorboardVisBackend

    with closing(TensorboardVisBackend(str(trackers.save_dir(tracker, run.folder)))) as backend:
        backend.add_scalars(_scalars(verdict), _last_step(run))
        backend.experiment.add_text(_OUTCOME, verdict.outcome, _last_step(run))


def _to_wandb(tracker: Tracker, run: FinishedRun, verdict: Verdict) -> None:
    """Not through MMEngine's back end, which would take over and end a W&B run that the caller has open."""
    import wandb

    arguments = trackers.wandb_arguments(tracker, run.folder, run.record.id)
    arguments['reinit'] = 'create_new'
    with wandb.init(**arguments) as tracked:
        tracked.define_metric('gate/*', step_metric='iter')
        tracked.log({**_scalars(verdict), _OUTCOME: verdict.outcome, 'iter': _last_step(run)})


def _to_mlflow(tracker: Tracker, run: FinishedRun, verdict: Verdict) -> None:
    """Through a client, since MMEngine's back end would reopen the run and change when it ended."""
    os.environ.setdefault('MLFLOW_DISABLE_TELEMETRY', 'true')
    from mlflow import MlflowClient
    from mlflow.entities import Metric, RunTag
    from mlflow.utils.time import get_current_time_millis

    arguments = trackers.mlflow_arguments(tracker, run.folder)
    client = MlflowClient(arguments['tracking_uri'])
    experiment = client.get_experiment_by_name(arguments['exp_name'])
    wanted = f"tags.{trackers.MLFLOW_RUN_TAG} = '{run.record.id}'"
    found = client.search_runs([experiment.experiment_id], wanted) if experiment else []
    if not found:
        raise MmcladError(f'the experiment "{arguments["exp_name"]}" does not have this run')
    now = get_current_time_millis()
    scalars = trackers.with_mlflow_names(_scalars(verdict))
    metrics = [Metric(name, value, now, _last_step(run)) for name, value in scalars.items()]
    client.log_batch(found[0].info.run_id, metrics, tags=[RunTag(_OUTCOME, verdict.outcome)], synchronous=True)


_WRITERS = {
    trackers.JSON_LOG: _to_json_log,
    trackers.TENSORBOARD: _to_tensorboard,
    trackers.WANDB: _to_wandb,
    trackers.MLFLOW: _to_mlflow,
}
