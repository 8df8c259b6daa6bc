"""One run of a sweep: its folder, its command, and whom it can share a first task with."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from mmclad.detection.first_task import FirstTask
from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError
from mmclad.jobs import open_trainer
from mmclad.runs.folder import RunFolder
from mmclad.studies.candidates import Candidate
from mmclad.studies.changes import check_same_code, check_same_labels

logger = logging.getLogger(__name__)

_MESSAGE = re.compile(r'^(?:error: (.*(?:\n  .*)*)|([\w.]*(?:Error|Exception): .*|Stopped by \w+))', re.MULTILINE)
_LONGEST_MESSAGE = 300


class SweepRun:
    """A candidate with one seed, scored on one split."""

    def __init__(self, candidate: Candidate, seed: int, split: str, root: Path) -> None:
        """Refuses a folder that holds a user's files, or a run of another config, code or labels."""
        self.candidate, self.seed, self.split = candidate, seed, split
        self.name = (candidate.folder / (f'{split}-seed{seed}' if candidate.values else f'seed{seed}')).as_posix()
        self.folder = RunFolder(root / self.name)
        self.folder.check_is_ours()
        self.output = self.folder.logs / 'output.log'
        self.failure: str | None = None
        self.first_task: FirstTask | None = None
        experiment = candidate.experiment_for(seed, split)
        self.modules: list[str] = list(experiment.config.custom_imports.imports)  # the code that its results rest on
        try:
            with open_trainer(experiment, Ranks('none')) as trainer:
                self.modules += [type(method).__module__ for method in trainer.methods]
                if isinstance(trainer, DetectionTrainer):
                    self.first_task = FirstTask.of(experiment, trainer.methods)
        except InputError as error:
            self.fail(str(error))
            return
        if self.folder.has_progress:
            self.folder.check_same_config(trainer.experiment)
            check_same_code(self.folder, self.modules)
            check_same_labels(self.folder, experiment.settings.scenario.data_root)

    @property
    def is_finished(self) -> bool:
        """Whether it has results, and they are known to be of its config."""
        return self.failure is None and self.folder.is_finished

    def arguments(self, lender: 'SweepRun | None', imports: Sequence[str]) -> list[str]:
        """The words after ``mmclad`` that train or resume it. ``imports`` are the modules that the user allowed."""
        words = ['train', self.candidate.config, f'--work-dir={self.folder.path}', f'--seed={self.seed}', '--resume']
        if lender:
            words += [f'--first-task-from={lender.folder.path}']
            imports = [*imports, *lender.candidate.experiment.config.custom_imports.imports]
        modules = [module for module in dict.fromkeys(imports) if not module.startswith('mmclad.')]
        words += ['--allow-import', *modules] if modules else []
        return [*words, '--cfg-options', *self.candidate.options, f'evaluation.split={self.split}']

    def note_end(self, output_start: int) -> None:
        """Find out how its process ended. That wrote to ``output`` from this offset."""
        if self.folder.results in self.folder.path.iterdir():  # over NFS, only a listing is sure to be fresh
            logger.info('Finished %s.', self.name)
            return
        with self.output.open(errors='replace') as file:
            file.seek(output_start)
            messages = _MESSAGE.findall(file.read())
        self.fail(''.join(messages[-1]) if messages else 'It ended with no message, as when memory runs out.')

    def fail(self, message: str) -> None:
        """Mark it as failed, for this call of the sweep."""
        self.failure = ' '.join(message.split())[:_LONGEST_MESSAGE]
        logger.warning('%s failed: %s', self.name, self.failure)
