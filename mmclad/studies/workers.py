"""Runs a sweep's commands, as processes on this machine or on Slurm."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from mmclad.engine.cores import usable_cores
from mmclad.errors import InputError, as_input_error
from mmclad.files import writing_to

_BYTES_A_RUN = 4 * 2**30
_FREE_GPU_SHARE = 0.1  # of its memory that may be in use, as by a desktop
_DEFAULTS = dict(name='mmclad', timeout_min=24 * 60, slurm_gpus_per_node=1, slurm_cpus_per_task=5)
_SLURM_JOBS = 64
_MOST_REQUEUES = 30
# Slurm's states from which a job never comes back. submitit also takes SUSPENDED, CONFIGURING and others for an end.
_ENDED = ('BOOT_FAIL', 'CANCELLED', 'COMPLETED', 'DEADLINE', 'FAILED', 'OUT_OF_MEMORY', 'REVOKED')
# A job shows these for a while before it is queued again, or for good if it is not.
_MAY_BE_REQUEUED = ('NODE_FAIL', 'PREEMPTED', 'TIMEOUT')
_REQUEUE_SECONDS = 300


class Job(Protocol):
    """A command that has been started."""

    def done(self) -> bool:
        """Whether it has ended, well or not."""


class Process(subprocess.Popen[bytes]):
    """A command whose output is added to a file."""

    def __init__(self, command: Sequence[str], output: Path, variables: Mapping[str, str]) -> None:
        with output.open('ab') as file:
            super().__init__(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env={**os.environ, **variables}
            )

    def done(self) -> bool:
        """Whether it has ended."""
        return self.poll() is not None


class Workers:
    """Gives each run a free GPU, or where there is no GPU a share of the cores."""

    def __init__(self, jobs: int | None) -> None:
        self._jobs = jobs

    def slots(self, runs: int) -> list[dict[str, str]]:
        """The environment variables of each process that may run at one time."""
        cores = usable_cores()
        threads = os.environ.get('OMP_NUM_THREADS', '')
        gpus = free_gpus()
        memory = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')
        fitting = min(cores // max(int(threads) if threads.isdecimal() else 1, 1), memory // _BYTES_A_RUN)
        count = min(self._jobs or len(gpus) or max(fitting, 1), runs)
        shared = dict(OMP_NUM_THREADS=threads or str(max(cores // count, 1)))
        return [shared | (dict(CUDA_VISIBLE_DEVICES=gpus[slot % len(gpus)]) if gpus else {}) for slot in range(count)]

    def start(self, arguments: Sequence[str], output: Path, variables: Mapping[str, str]) -> Job:
        """Start ``mmclad`` with these arguments."""
        return Process(mmclad_command(arguments), output, variables)

    def stop(self, jobs: Sequence[Any]) -> None:
        """Let the jobs that still run save and stop."""
        for process in jobs:
            process.terminate()
        for process in jobs:
            process.wait()


def mmclad_command(arguments: Sequence[str]) -> list[str]:
    """A command that imports from where this process does. ``python -m`` would also import from the current folder."""
    code = f'import sys; sys.path[:] = {sys.path!r}; import runpy; runpy.run_module("mmclad", run_name="__main__")'
    return [sys.executable, '-c', code, *arguments]


def free_gpus() -> list[str]:
    """The GPUs in ``CUDA_VISIBLE_DEVICES``, or without it those that nothing else uses."""
    if not shutil.which('nvidia-smi'):
        return []
    if (chosen := os.environ.get('CUDA_VISIBLE_DEVICES')) is not None:
        return [gpu for gpu in map(str.strip, chosen.split(',')) if gpu not in ('', '-1')]
    query = ['nvidia-smi', '--query-gpu=uuid,memory.used,memory.total', '--format=csv,noheader,nounits']
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    gpus = [line.split(', ') for line in answer.stdout.splitlines() if line.startswith('GPU-')]
    # A GPU that shares the host's memory reports none.
    free = [uuid for uuid, used, total in gpus if not used.isdecimal() or int(used) <= _FREE_GPU_SHARE * int(total)]
    if gpus and not free:
        raise InputError('Every GPU is in use. Wait, or name those to use in CUDA_VISIBLE_DEVICES.')
    return free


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
