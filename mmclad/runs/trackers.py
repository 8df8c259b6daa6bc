"""Where a run's trackers are, and which of those that a stored config names may be written to. Imports no torch.

A tracker is an entry of ``visualizer.vis_backends``. A run may be someone else's, and its tracker would then send this
user's config and scores to their account.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmclad.files import cache_folder
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

Tracker = Mapping[str, Any]

JSON_LOG = 'LocalVisBackend'
TENSORBOARD = 'TensorboardVisBackend'
MLFLOW = 'MLflowVisBackend'
WANDB = 'WandbVisBackend'
MLFLOW_RUN_TAG = 'mmclad_run'
# None of these keys says where the data goes.
_LABEL_KEYS = {'type', 'name', 'exp_name', 'run_name', 'tags', 'params'}
_TRUST_FORMAT = 1


def trust(tracker: Tracker) -> None:
    """Note that this user trains with a tracker, so that updates and later verdicts may use it too."""
    if not _stays_in_the_run(tracker):
        with suppress(OSError):  # without the note, the user has to name the tracker again
            note = _trust_file(tracker)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def is_trusted(tracker: Tracker) -> bool:
    """Whether a stored tracker writes only to the run's folder, or to a place that this user has named."""
    return _stays_in_the_run(tracker) or _is_users_mlflow(tracker) or os.path.lexists(_trust_file(tracker))


def _stays_in_the_run(tracker: Tracker) -> bool:
    return tracker.get('type') in (JSON_LOG, TENSORBOARD) and tracker.keys() <= _LABEL_KEYS


def _is_users_mlflow(tracker: Tracker) -> bool:
    """Its store is the one that the environment names, or else within the run."""
    if tracker.get('type') != MLFLOW or not tracker.keys() <= {*_LABEL_KEYS, 'tracking_uri'}:
        return False
    is_own_store = tracker.get('tracking_uri') in (None, os.environ.get('MLFLOW_TRACKING_URI'))
    return is_own_store and find_spec('mlflow') is not None


def _trust_file(tracker: Tracker) -> Path:
    """An empty file that is named by a hash, since an address may hold a password."""
    text = json.dumps(tracker, sort_keys=True, default=repr)
    return cache_folder('trackers') / f'{_TRUST_FORMAT}-{hashlib.sha256(text.encode()).hexdigest()}'


def inherited_trackers(trackers: Sequence[Tracker]) -> list[Tracker]:
    """Those of a parent's trackers that its update takes over."""
    inherited = []
    for tracker in trackers:
        if is_trusted(tracker):
            inherited.append(_without_run_names(tracker))
        else:
            logger.info(
                "The run's %s is not used. Name it in --cfg-options visualizer.vis_backends.", tracker.get('type')
            )
    return inherited


def _without_run_names(tracker: Tracker) -> Tracker:
    """The update is a run of its own in the tracker."""
    kept = {key: value for key, value in tracker.items() if key != 'run_name'}
    if tracker.get('type') == WANDB and (arguments := tracker.get('init_kwargs')):
        kept['init_kwargs'] = {key: value for key, value in arguments.items() if key not in ('id', 'name')}
    return kept


def save_dir(tracker: Tracker, folder: RunFolder) -> Path:
    """Where MMEngine's visualizer has a tracker keep its files."""
    return Path(tracker.get('save_dir') or folder.logs / 'vis_data')


def wandb_arguments(tracker: Tracker, folder: RunFolder, run_id: str) -> dict[str, Any]:
    """Those of ``wandb.init`` with which a run is the same W&B run whenever it is opened."""
    ours = dict(id=run_id, name=folder.path.absolute().name, resume='allow', allow_val_change=True)
    return dict(ours, dir=str(save_dir(tracker, folder))) | dict(tracker.get('init_kwargs') or {})


def mlflow_arguments(tracker: Tracker, folder: RunFolder) -> dict[str, Any]:
    """The store and the experiment. MMEngine's default store is one that MLflow no longer takes."""
    if address := tracker.get('tracking_uri') or os.environ.get('MLFLOW_TRACKING_URI'):
        return dict(tracking_uri=address, exp_name=tracker.get('exp_name') or 'Default')
    place = save_dir(tracker, folder).absolute()
    return dict(
        tracking_uri=f'sqlite:///{place / "mlflow.db"}',
        exp_name=tracker.get('exp_name') or 'mmclad',  # the default one keeps its files in the current folder
        artifact_location=tracker.get('artifact_location') or (place / 'artifacts').as_uri(),
    )


def with_mlflow_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """The names of classes and domains are the user's, and MLflow refuses most signs."""
    return {re.sub(r'[^\w ./-]', '_', str(name)): value for name, value in values.items()}
