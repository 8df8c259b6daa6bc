"""Keeps the workers busy, and lets runs that have the same first task train it once."""

import logging
import shlex
import time
from collections import defaultdict
from collections.abc import Sequence

from mmclad.files import writing_to
from mmclad.studies.changes import record_code
from mmclad.studies.sweep_run import SweepRun
from mmclad.studies.workers import Job, Workers

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class Scheduler:
    """Starts each run in a process of its own. All that it knows of earlier calls is in the run folders."""

    def __init__(self, workers: Workers, imports: Sequence[str]) -> None:
        self._workers, self._imports = workers, imports
        self._by_first_task: dict[str, list[SweepRun]] = defaultdict(list)
        self._running: dict[SweepRun, tuple[Job, int, int]] = {}  # with its slot, and where its output starts

    def train(self, runs: Sequence[SweepRun]) -> None:
        """Bring each run to its end or to a failure. If this is stopped, the runs save and stop too."""
        for run in runs:
            if run.first_task:
                self._by_first_task[run.first_task.key].append(run)
        waiting = [run for run in runs if not run.failure and not run.is_finished]
        # Seed by seed, so that a stopped sweep has whole rounds. Those that can lend a first task to all go first.
        waiting.sort(key=lambda run: (run.seed, bool(run.first_task and run.first_task.changed_model)))
        if not waiting:
            return
        slots = self._workers.slots(len(waiting))
        logger.info('%d of %d runs to train, up to %d at a time.', len(waiting), len(runs), len(slots))
        try:
            while waiting or self._running:
                for slot in sorted(set(range(len(slots))) - {slot for _, slot, _ in self._running.values()}):
                    if ready := next(filter(self._can_start, waiting), None):
                        waiting.remove(ready)
                        self._start(ready, slot, slots[slot])
                time.sleep(_POLL_SECONDS)
                for run, (job, _, output_start) in list(self._running.items()):
                    if job.done():
                        del self._running[run]
                        run.note_end(output_start)
        finally:
            self._workers.stop([job for job, _, _ in self._running.values()])

    def _lenders(self, run: SweepRun) -> list[SweepRun]:
        if not (ours := run.first_task):
            return []
        others = [other for other in self._by_first_task[ours.key] if other is not run]
        return [other for other in others if other.first_task and other.first_task.serves(ours)]

    def _ready_lender(self, run: SweepRun) -> SweepRun | None:
        return next((other for other in self._lenders(run) if other.folder.task_model(0).is_file()), None)

    def _can_start(self, run: SweepRun) -> bool:
        """A run waits while another trains its first task. If that one fails, it trains the task itself."""
        is_under_way = any(other in self._running for other in self._lenders(run))
        return not is_under_way or self._ready_lender(run) is not None or run.folder.has_progress

    def _start(self, run: SweepRun, slot: int, variables: dict[str, str]) -> None:
        arguments = run.arguments(self._ready_lender(run), self._imports)
        with writing_to(run.output, '--work-dir'):
            run.output.parent.mkdir(parents=True, exist_ok=True)
            if not run.folder.has_progress:
                record_code(run.folder, run.modules)
            with run.output.open('a', encoding='utf-8', errors='backslashreplace') as file:
                print('$ mmclad', shlex.join(arguments), file=file)
                output_start = file.tell()
        logger.info('Starting %s.', run.name)
        self._running[run] = self._workers.start(arguments, run.output, variables), slot, output_start
