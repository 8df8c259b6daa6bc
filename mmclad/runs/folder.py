"""The folder that a run writes: its layout, its lock and its record. Imports no torch."""

import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmclad.config.experiment import Experiment, experiment_of
from mmclad.config.schema import Settings
from mmclad.errors import InputError, as_input_error, listing
from mmclad.files import PARTIAL_SUFFIX, check_format, portable_path, read_json, write_json, write_text, writing_to
from mmclad.runs import migrate
from mmclad.runs.stored_config import check_imports, read_config, write_config

logger = logging.getLogger(__name__)

RUN_FORMAT = 3
RESULTS_FORMAT = 1

_PARTIAL = re.compile(rf'\..+\.\d+{re.escape(PARTIAL_SUFFIX)}')
# What a run may write before its first checkpoint.
_WORK = re.compile(
    r'(memory|check)/images/[0-9a-f]{32}(\.\w+)?|memory/memory\.json|(continuous|gallery)\.json|models/after-\d+\.pth'
    r'|(check|predictions)/(after|domain|learned|taught|trained|truth|unlabelled-test)(-\d+(-on-\d+)?)?\.(json|npz)'
)
_LOCK_START = re.compile(rb'process \d+ on ')
_LOG_START = re.compile(rb'[\d-]+ [\d:,]+ DEBUG (.*mmclad|[^\n]*\Z)')  # a full disk may cut the line short
_SEAL = '# Written by mmclad, with the checksum '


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
    """Knows where each file of a run is. docs/reference.md describes them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = portable_path(os.fspath(path))
        self.config = self.path / 'config.py'  # for MMDetection's tools
        self.stored_config = self.path / 'config.json'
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
        self.code = self.logs / 'code.json'  # in a sweep, the hashes of the user's modules
        self.report = self.path / 'report.html'
        self.samples_file = self.predictions / 'truth.json'
        self._record = self.path / 'run.json'
        self._lock = self.path / '.lock'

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

    def taught_file(self, row: int) -> Path:
        """The labels that teachers made for a row."""
        return self.predictions / f'taught-{row}.json'

    @property
    def teacher_labels(self) -> Path:
        """The folder that an update's teachers write. It is there before the run is."""
        return self.path / 'labels'

    @property
    def public_parent(self) -> Path:
        """The run that is made of the public weights which an update starts from."""
        return self.path / 'parent'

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
        self.check_is_ours()
        is_new = not self.path.exists()
        with writing_to(self.path, '--work-dir'):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open('a+')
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
            self.check_may_start(resume)
            if self.has_record:
                self._remove_leftovers()
            try:
                yield
            except InputError:
                if is_new and not self._record.is_file():
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def check_may_start(self, resume: bool) -> None:
        """Refuse to start afresh where that would lose work."""
        if self.has_progress and not resume:
            raise InputError(f'{self.path} already holds a run. Go on with --resume, or choose another --work-dir.')

    def check_is_ours(self) -> None:
        """Refuse a folder that is no run, and has a file of the user's where a run would write."""
        if self.has_record:
            return
        shared = (self.path, self.logs, self.code, self.samples_file, self._lock)
        ours = [*(path for path in vars(self).values() if path not in shared), self.task_model(0).parent]
        taken = [path for path in ours if os.path.lexists(path)]
        # A run that was refused before its first step leaves these two, and no record.
        for path, start in ((self._lock, _LOCK_START), (self.logs / 'train.log', _LOG_START)):
            if os.path.lexists(path) and not _starts_as(path, start):
                taken.append(path)
        if taken:
            names = listing(path.relative_to(self.path) for path in taken)
            raise InputError(f'{self.path} is no mmclad run, but has {names}. Choose another --work-dir.')

    @property
    def has_record(self) -> bool:
        """Whether mmclad wrote the folder's ``run.json``. Other tools use that name too."""
        try:
            content = read_json(self._record)
        except InputError:
            return False
        return isinstance(content, dict) and content.keys() >= {'format', 'steps', 'annotation_hashes', 'id'}

    def _remove_leftovers(self) -> None:
        """Half-written files, and all of a start that reached no checkpoint, which may have had another config."""
        starts_afresh = not self.has_progress
        stores = [self.checkpoints, self.predictions, self.memory, self.check, self.task_model(0).parent]
        for path in [*self.path.glob('*'), *(path for store in stores for path in store.rglob('*'))]:
            name = path.relative_to(self.path).as_posix()
            if _PARTIAL.fullmatch(path.name) or (starts_afresh and _WORK.fullmatch(name)):
                path.unlink()

    def begin(self, experiment: Experiment, record: RunRecord) -> None:
        """Store the record and the config, before the first step."""
        self.write_record(record)
        config = experiment.as_config()
        write_config(self.stored_config, config)
        if self._is_config_edited():
            logger.info('%s was edited, and is left as it is. The run goes by config.json.', self.config)
        else:
            write_text(self.config, _sealed(config.pretty_text))

    def _is_config_edited(self) -> bool:
        text = self.config.read_text('utf-8', 'replace') if self.config.is_file() else ''
        return _SEAL in text and _sealed(text.partition('\n')[2]) != text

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
        config, path = migrate.config(self) or (read_config(self.stored_config), self.stored_config)
        if builds or any(key.partition('.')[0] not in Settings.model_fields for key in options or ()):
            with as_input_error(str(path)):
                check_imports(config, self.path)
        return experiment_of(migrate.settings(config), path, options)

    def check_same_config(self, experiment: Experiment) -> None:
        """Refuse to resume with a config that would learn something else."""
        if differences := self.read_experiment(builds=False).differences(experiment):
            lines = ''.join(f'\n  {difference}' for difference in differences)
            raise InputError(
                f'Cannot resume {self.path}, since the config changed. Undo this, or choose another --work-dir:{lines}'
            )

    def share_final_model(self, row: int) -> None:
        """Make the last row's weights a second name of ``model.pth``, where the file system can."""
        link = self.task_model(row).with_name(f'.link.{os.getpid()}{PARTIAL_SUFFIX}')
        with suppress(OSError):
            link.hardlink_to(self.model)
            link.replace(self.task_model(row))

    def write_results(self, results: dict[str, Any]) -> None:
        """Write the results, which marks the run as finished."""
        write_json(self.results, results, indent=1)

    def read_results(self) -> dict[str, Any]:
        """The results of a finished run."""
        if not self.is_finished:
            advice = 'Finish it with --resume.' if self.has_record else 'Give the --work-dir of a run.'
            raise InputError(f'{self.path} is not a finished run: it has no {self.results.name}. {advice}')
        results = read_json(self.results)
        check_format(results, RESULTS_FORMAT, self.results)
        return migrate.results(results, self)


def _starts_as(path: Path, start: re.Pattern[bytes]) -> bool:
    """Whether a file is empty or begins so."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open('rb') as file:
        line = file.readline(1000)
    return not line or bool(start.match(line))


def _sealed(text: str) -> str:
    """The text under a line that shows whether anyone has changed it."""
    return f'{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n{text}'
