"""Hands a sweep's commands to Slurm through submitit."""

import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmclad.errors import InputError, as_input_error
from mmclad.files import writing_to
from mmclad.studies.workers import Job, Process, Workers, mmclad_command

_DEFAULTS = dict(name='mmclad', timeout_min=24 * 60, slurm_gpus_per_node=1, slurm_cpus_per_task=5)
_SLURM_JOBS = 64
_MOST_REQUEUES = 30
# Slurm's states from which a job never comes back. submitit also takes SUSPENDED, CONFIGURING and others for an end.
_ENDED = ('BOOT_FAIL', 'CANCELLED', 'COMPLETED', 'DEADLINE', 'FAILED', 'OUT_OF_MEMORY', 'REVOKED')
# A job shows these for a while before it is queued again, or for good if it is not.
_MAY_BE_REQUEUED = ('NODE_FAIL', 'PREEMPTED', 'TIMEOUT')
_REQUEUE_SECONDS = 300


class ClusterWorkers(Workers):
    """Submits a job for each run. ``executor`` is ``slurm``, or ``local`` for submitit's stand-in for it.

    submitit stores each job as a pickle. They go in a new folder, so that none that came with a sweep's folder is ever
    loaded, and no result is read back.
    """

    def __init__(self, jobs: int | None, executor: str, options: Mapping[str, Any], root: Path) -> None:
        try:
            import submitit
        except ImportError as error:
            raise InputError("--executor needs submitit. In a clone of mmclad, run: pip install '.[slurm]'") from error
        super().__init__(jobs)
        self._is_local = executor == 'local'
        with writing_to(root, '--work-dir'):
            (root / 'submitit').mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=root / 'submitit'))
        with as_input_error(f'--executor {executor}'):
            self._executor = submitit.AutoExecutor(self._folder, executor, slurm_max_num_timeout=_MOST_REQUEUES)
        with as_input_error('--executor-options'):
            own = {key: value for key, value in _DEFAULTS.items() if key.removeprefix('slurm_') not in options}
            self._executor.update_parameters(**{**own, **options})

    def slots(self, runs: int) -> list[dict[str, str]]:
        return super().slots(runs) if self._is_local else [{}] * min(self._jobs or _SLURM_JOBS, runs)

    def start(self, arguments: Sequence[str], output: Path, variables: Mapping[str, str]) -> Job:
        with as_input_error('Cannot submit a job'):
            job = self._executor.submit(ResumableCommand(mmclad_command(arguments), output.absolute(), variables))
        return job if self._is_local else SlurmJob(job)

    def stop(self, jobs: Sequence[Any]) -> None:
        for job in jobs:
            job.cancel(check=False)
        for pickled in self._folder.glob('*.pkl'):
            pickled.unlink()


class SlurmJob:
    """A job of submitit's that counts as done only once Slurm will not run it again."""

    def __init__(self, job: Any) -> None:
        self._job = job
        self._seen_running = time.monotonic()

    def done(self) -> bool:
        """Whether it has ended for good."""
        # submitit writes this file when the command ends or cannot be requeued. The listing is fresh even over NFS.
        result = self._job.paths.result_pickle
        if result in result.parent.iterdir():
            return True
        state = self._job.state.upper()
        if not state.startswith(_MAY_BE_REQUEUED):
            self._seen_running = time.monotonic()
        return state.startswith(_ENDED) or time.monotonic() - self._seen_running > _REQUEUE_SECONDS

    def cancel(self, check: bool) -> None:
        """Take it out of the queue, or stop it."""
        self._job.cancel(check=check)


class ResumableCommand:
    """What a job runs. Before its time is up, submitit calls ``checkpoint`` and queues the job again."""

    def __init__(self, command: Sequence[str], output: Path, variables: Mapping[str, str]) -> None:
        self._arguments = command, output, variables
        self._process: Process | None = None

    def __call__(self) -> None:
        # Slurm's warning may reach every process of the job. The command inherits this, or the warning would kill it.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self._process = Process(*self._arguments)
        signal.signal(signal.SIGUSR2, handler)
        try:
            self._process.wait()
        finally:
            self._process.terminate()

    def checkpoint(self) -> Any:
        """Let the command save and stop, and give the job that goes on with it."""
        from submitit.helpers import DelayedSubmission

        if self._process:
            self._process.terminate()
            with suppress(ChildProcessError):
                os.waitpid(self._process.pid, 0)  # this is a signal handler, and the interrupted `wait` holds a lock
        return DelayedSubmission(ResumableCommand(*self._arguments))
