"""Runs an experiment of either track: picks its trainer, locks its folder, trains, and writes the report."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmclad.classification.trainer import StreamTrainer
from mmclad.config.experiment import Experiment
from mmclad.config.options import suggesting_arguments
from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.distributed import Ranks
from mmclad.engine.process import logging_to, mmdetection_process
from mmclad.engine.trainer import Trainer
from mmclad.errors import reporting_full_disk
from mmclad.files.scratch import command_scope
from mmclad.report.page import write_report
from mmclad.runs.results import versions
from mmclad.runs.run import FinishedRun
from mmclad.speedups.switches import gains_from_amp, tune_process

logger = logging.getLogger(__name__)


@contextmanager
def open_trainer(experiment: Experiment, ranks: Ranks) -> Iterator[Trainer]:
    """The trainer of the experiment's track, in a process that is set up for it until the block ends."""
    with ExitStack() as stack:
        with ranks.sharing_errors():
            stack.enter_context(suggesting_arguments(experiment.config))
            workers = experiment.settings.train_dataloader.num_workers
            stack.enter_context(mmdetection_process(experiment.config, ranks.device, workers))
            tune_process(experiment.settings.tuning)
            trainer = (StreamTrainer if experiment.settings.stream else DetectionTrainer)(experiment, ranks)
        yield trainer


@reporting_full_disk()
@command_scope()
def train(
    experiment: Experiment, launcher: str | None = None, resume: bool = False, writes_report: bool = True
) -> dict[str, Any] | None:
    """Run or resume an experiment. The first rank returns its results."""
    with Ranks(launcher) as ranks, open_trainer(experiment, ranks) as trainer, ExitStack() as stack:
        folder = trainer.folder
        if experiment.uses_amp and not gains_from_amp(ranks.device):
            logger.info('This CPU has no bfloat16 instructions, so float32 is quicker, and is used despite --amp.')
        with ranks.sharing_errors():
            if ranks.is_main:
                stack.enter_context(folder.claim(resume))
                if folder.has_progress:
                    folder.check_same_config(trainer.experiment)
        if ranks.gather(folder.is_finished)[0]:
            logger.info('%s is already finished.', folder.path)
            results = folder.read_results()
        else:
            if ranks.is_main:
                stack.enter_context(logging_to(folder.logs / 'train.log'))
            logger.debug('%s on %d x %s', versions(), ranks.world_size, ranks.device)
            results = trainer.train()
        with ranks.sharing_errors():  # the other ranks wait, since Slurm ends a job soon after its first task ends
            if ranks.is_main and writes_report and not folder.report.is_file():
                write_report([FinishedRun(folder.path)], folder.report)
        return results if ranks.is_main else None
