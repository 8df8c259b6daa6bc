"""A run's tensor files: its checkpoints, ``model.pth``, and the methods' state."""

import copy
import hashlib
import io
import logging
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmclad import __version__
from mmclad.errors import InputError, MmcladError, as_input_error, listing
from mmclad.files import atomic_writer, check_format, sha256
from mmclad.models.weights import MODEL_FORMAT, cpu_state, read_weights
from mmclad.runs import migrate

logger = logging.getLogger(__name__)
CHECKPOINT_FORMAT = 1
_DIGITS = 16
_NAME = re.compile(rf'task(\d+)-step(\d+)-([0-9a-f]{{{_DIGITS}}})\.pth')
METHODS_FORMAT = 2
_SAME_AS_MODEL = 'mmclad: as in model.pth'

# A method's class name, and its state.
NamedState = tuple[str, dict[str, Any]]


@dataclass
class Checkpoint:
    """The run after ``step`` optimizer steps of the task with index ``task``."""

    task: int = 0
    step: int = 0
    scores: list[list[dict[str, Any]]] = field(default_factory=list)  # a row for each finished task
    seconds: float = 0.0
    times: list[dict[str, float]] = field(default_factory=list)
    state_dict: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # optimizer, schedulers and hooks; empty between tasks
    methods: list[dict[str, Any]] = field(default_factory=list)


class CheckpointStore:
    """The folder of checkpoints, of which the newest ``keep`` stay. A name holds a place in the run and a checksum."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and delete the oldest. Weights that are not finite are refused."""
        if not all(tensor.isfinite().all() for tensor in checkpoint.state_dict.values()):
            raise MmcladError(
                f'The weights are NaN or infinite after step {checkpoint.step} of task {checkpoint.task + 1}, and were '
                'not saved. Lower the learning rate, or set optim_wrapper.clip_grad.'
            )
        buffer = io.BytesIO()
        torch.save(dict(vars(checkpoint), format=CHECKPOINT_FORMAT), buffer)
        checksum = hashlib.sha256(buffer.getbuffer()).hexdigest()[:_DIGITS]
        with atomic_writer(self.folder / f'task{checkpoint.task}-step{checkpoint.step:07}-{checksum}.pth') as file:
            file.write(buffer.getbuffer())
        for path in self._newest_first()[self.keep :]:
            path.unlink()

    def newest_whole(self) -> Path | None:
        """The newest checkpoint that is undamaged. Newer ones are set aside, so that they never count as kept."""
        paths = self._newest_first()
        whole = next((path for path in paths if path.stem.endswith(sha256(path)[:_DIGITS])), None)
        if paths and whole is None:
            raise InputError(f'Every checkpoint in {self.folder} is damaged. Delete that folder to start afresh.')
        for path in paths[: paths.index(whole)] if whole else ():
            logger.warning('The checkpoint %s is damaged. Falling back to the one before.', path)
            path.rename(path.with_suffix('.damaged'))
        return whole

    def clear(self) -> None:
        """Delete the checkpoints, which a finished run does without."""
        for path in self._places():
            path.unlink()
        with suppress(OSError):  # the user may keep other files there
            self.folder.rmdir()

    def oldest_task(self) -> int:
        """The index of the task that the oldest kept checkpoint is in."""
        return min(task for task, _ in self._places().values())

    def _newest_first(self) -> list[Path]:
        places = self._places()
        return sorted(places, key=places.__getitem__, reverse=True)

    def _places(self) -> dict[Path, tuple[int, int]]:
        named = {path: _NAME.fullmatch(path.name) for path in self.folder.glob('*.pth')}
        return {path: (int(name[1]), int(name[2])) for path, name in named.items() if name}


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint without running anything that it holds."""
    try:
        content = torch.load(path, map_location='cpu', weights_only=True)
    except pickle.UnpicklingError as error:
        objects = listing(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise InputError(
            f'{path} holds Python objects ({objects}), which are not safe to load. The state of a method or hook must '
            'be tensors and plain values.'
        ) from error
    check_format(content, CHECKPOINT_FORMAT, path)
    del content['format']
    return Checkpoint(**migrate.checkpoint(content))


def write_model(path: Path, model: nn.Module, classes: Sequence[str], tasks: Sequence[str]) -> None:
    """Write a model's weights as a checkpoint that MMDetection reads too."""
    meta = dict(format=MODEL_FORMAT, mmclad=__version__, dataset_meta=dict(classes=list(classes)), tasks=list(tasks))
    with atomic_writer(path) as file:
        torch.save(dict(state_dict=cpu_state(model), meta=meta), file)


def write_method_states(path: Path, states: Sequence[NamedState], weights: Mapping[str, Tensor]) -> None:
    """Write what an update of the run will start from. A copy of one of the final ``weights`` is not stored again."""

    def without_copy(key: Any, value: Any) -> Any:
        if not isinstance(value, Tensor) or key not in weights or value.dtype != weights[key].dtype:
            return value
        return _SAME_AS_MODEL if torch.equal(value.cpu(), weights[key]) else value

    methods = [dict(type=name, state=_mapped(state, without_copy)) for name, state in states]
    with atomic_writer(path) as file:
        torch.save(dict(format=METHODS_FORMAT, methods=methods), file)


def read_method_states(path: Path, model_file: Path) -> list[NamedState]:
    """Read what ``write_method_states`` wrote beside a ``model.pth``."""
    with as_input_error(f'Cannot read {path}'):
        content = torch.load(path, map_location='cpu', weights_only=True)
    check_format(content, METHODS_FORMAT, path)
    weights = cache(lambda: read_weights(model_file).tensors)

    def with_copy(key: Any, value: Any) -> Any:
        return weights()[key].clone() if isinstance(value, str) and value == _SAME_AS_MODEL else value

    return [(method['type'], _mapped(method['state'], with_copy)) for method in content['methods']]


def _mapped(state: dict[Any, Any], change: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    """A state with each value in its nested dictionaries changed."""
    changed = copy.copy(state)
    for key, value in state.items():
        changed[key] = _mapped(value, change) if isinstance(value, dict) else change(key, value)
    return changed
