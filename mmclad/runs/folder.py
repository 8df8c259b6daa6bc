"""The folder that a run writes: its layout, its lock and its record. Imports no torch."""

import errno
import fcntl
import os
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmclad.config.experiment import Experiment, experiment_of
from mmclad.config.schema import Settings
from mmclad.errors import InputError, as_input_error, listing
from mmclad.files import PARTIAL_SUFFIX, check_format, portable_path, read_json, write_json, write_text
from mmclad.runs.imports import check_imports
from mmclad.runs.stored_config import read_config, read_literal_config, write_config

RUN_FORMAT = 3  # format 1 had no config.json, and format 2 held out images whose near-duplicates it trained on
RESULTS_FORMAT = 1


@dataclass
class RunRecord:
    """What a resumed run cannot work out again, since earlier tasks' files may be gone."""

    steps: list[int]
    annotation_hashes: dict[str, str]
    first_world_size: int = 1
    parent: str | None = None  # the id of the run that an update started from
    samples: list[int] = field(default_factory=list)  # in each segment of a stream
    resumed_from: list[list[int]] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    format: int = RUN_FORMAT  # a resumed run keeps the one that it began with


class RunFolder:
    """Knows where each file of a run is. docs/runs.md describes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = portable_path(str(path))
        self.config = self.path / 'config.py'  # for MMDetection's tools
        self._stored_config = self.path / 'config.json'
        self.results = self.path / 'results.json'
        self.model = self.path / 'model.pth'
        self.checkpoints = self.path / 'checkpoints'
        self.logs = self.path / 'logs'
        self.predictions = self.path / 'predictions'
        self.memory = self.path / 'memory'
        self.check = self.path / 'check'
        self.methods = self.path / 'methods.pth'
        self.gallery = self.path / 'gallery.json'
        self.continuous = self.path / 'continuous.json'
        self.gate = self.path / 'gate.json'
        self.report = self.path / 'report.html'
        self.samples_file = self.predictions / 'truth.json'
        self._record = self.path / 'run.json'

    def truth_file(self, column: int) -> Path:
        """The labels that a domain was scored against."""
        return self.predictions / f'truth-{column}.json'

    def predictions_file(self, row: int, column: int) -> Path:
        """The predictions behind a cell of the matrix."""
        return self.predictions / f'after-{row}-on-{column}.json'

    def learned_file(self, column: int) -> Path:
        """In an update, what was found on an old domain when it had just been learned."""
        return self.predictions / f'learned-{column}.json'

    def late_file(self, column: int) -> Path:
        """What the gate found on labels that were supplied after training."""
        return self.predictions / f'late-{column}.json'

    def labels_file(self, row: int) -> Path:
        """A stream's predicted labels at a segment's end."""
        return self.predictions / f'after-{row}.json'

    def check_file(self, column: int) -> Path:
        """A domain's check set."""
        return self.check / f'domain-{column}.json'

    def trained_file(self, row: int) -> Path:
        """The fingerprints of the images that a row trained on."""
        return self.check / f'trained-{row}.npz'

    def unlabelled_file(self, number: int) -> Path:
        """The predictions for a test file that has no labels."""
        return self.predictions / f'unlabelled-test-{number}.json'

    def task_model(self, row: int) -> Path:
        """The weights after a row."""
        return self.path / 'models' / f'after-{row}.pth'

    @property
    def is_finished(self) -> bool:
        """Whether the results have been written."""
        return self.results.is_file()

    @property
    def has_progress(self) -> bool:
        """Whether starting afresh here would lose work."""
        return self.is_finished or self.model.is_file() or any(self.checkpoints.glob('*.pth'))

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Lock the folder for this job. It is refused if another job has it, or if work in it would be lost."""
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / '.lock').open('a+')
        except OSError as error:
            raise InputError(f'Cannot write to {self.path}: {error.strerror}. Choose another --work-dir.') from error
        with lock:
            # The system frees this kind of lock when its process dies, and loader workers do not inherit it.
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f'Cannot lock {self.path}: {error.strerror}. Choose another --work-dir.'
                    ) from error
                lock.seek(0)
                raise InputError(
                    f'Another job ({lock.read()}) is writing to {self.path}. Wait for it, or stop it.'
                ) from error
            lock.truncate(0)
            lock.write(f'process {os.getpid()} on {socket.gethostname()}')
            lock.flush()
            self._refuse_to_overwrite(resume)
            for partial in self.path.rglob(f'.*{PARTIAL_SUFFIX}') if self._record.is_file() else ():
                partial.unlink()
            try:
                yield
            except InputError:
                if is_new and not self._record.is_file():
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def _refuse_to_overwrite(self, resume: bool) -> None:
        if not self._record.is_file():
            ours = [path for path in vars(self).values() if path not in (self.path, self.logs, self.samples_file)]
            ours.append(self.task_model(0).parent)
            if taken := [path.name for path in ours if path.exists()]:
                raise InputError(f'{self.path} is no mmclad run, but has {listing(taken)}. Choose another --work-dir.')
        elif self.has_progress and not resume:
            raise InputError(f'{self.path} already holds a run. Go on with --resume, or choose another --work-dir.')

    def begin(self, experiment: Experiment, record: RunRecord) -> None:
        """Store the record and the config, before the first step."""
        self.write_record(record)
        config = experiment.as_config()
        write_config(self._stored_config, config)
        write_text(self.config, config.pretty_text)

    def write_record(self, record: RunRecord) -> None:
        """Write ``run.json``."""
        write_json(self._record, dict(format=record.format) | asdict(record), indent=1)

    def read_record(self) -> RunRecord:
        """Read ``run.json``."""
        content = read_json(self._record)
        check_format(content, RUN_FORMAT, self._record)
        return RunRecord(**content)

    def read_experiment(self, options: Mapping[str, Any] | None = None, builds: bool = True) -> Experiment:
        """The run's config, with dotted keys changed as by ``--cfg-options``.

        If the caller ``builds`` parts from it, or an option looks one up, it must need no import without consent.
        """
        is_data = self._stored_config.is_file()
        path = self._stored_config if is_data else self.config
        config = read_config(path) if is_data else read_literal_config(path)
        if builds or any(key.partition('.')[0] not in Settings.model_fields for key in options or ()):
            with as_input_error(str(path)):
                check_imports(config, self.path)
        return experiment_of(config, path, options)

    def check_same_config(self, experiment: Experiment) -> None:
        """Refuse to resume with a config that would learn something else."""
        if differences := self.read_experiment(builds=False).differences(experiment):
            lines = ''.join(f'\n  {difference}' for difference in differences)
            raise InputError(
                f'Cannot resume {self.path}, since the config changed. Undo this, or choose another --work-dir:{lines}'
            )

    def write_results(self, results: dict[str, Any]) -> None:
        """Write the results, which marks the run as finished."""
        write_json(self.results, results, indent=1)

    def read_results(self) -> dict[str, Any]:
        """The results of a finished run."""
        if not self.is_finished:
            advice = 'Finish it with --resume.' if self._record.is_file() else 'Give the --work-dir of a run.'
            raise InputError(f'{self.path} is not a finished run: it has no {self.results.name}. {advice}')
        results = read_json(self.results)
        check_format(results, RESULTS_FORMAT, self.results)
        return results
