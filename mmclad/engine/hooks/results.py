"""Finishes a run."""

from mmclad.engine.hooks.base import TrainerHook
from mmclad.engine.trainer import Trainer
from mmclad.models.weights.downloads import pinned
from mmclad.registry import HOOKS
from mmclad.runs.results import versions
from mmclad.runs.weights import write_model
from mmclad.speedups.bfloat16 import gains_from_amp


@HOOKS.register_module()
class ResultsHook(TrainerHook[Trainer]):
    """Adds the facts of the run to its results, and writes them with the final model."""

    def after_last_task(self) -> None:
        trainer, settings, record = self.trainer, self.trainer.settings, self.trainer.record
        trainer.results['run'] = dict(
            id=record.id,
            seed=settings.seed,
            limit=settings.limit,
            amp=trainer.experiment.uses_amp and gains_from_amp(trainer.ranks.device),
            device=trainer.ranks.device.type,
            world_size=trainer.ranks.world_size,
            steps=record.steps,
            resumed_from=record.resumed_from,
            first_task_from=settings.first_task_from,
            parent=record.parent,
            imported=settings.imported,
            seconds=trainer.clock.seconds,
            times=trainer.clock.times,
            versions=versions(),
            weights=self._first_weights(),
            annotation_hashes=record.annotation_hashes,
        )
        trainer.ranks.on_main(self._write)

    def _first_weights(self) -> list[str]:
        """Where the run's first weights came from. An address on the Hub names the commit."""
        settings = self.trainer.settings
        if settings.parent or settings.imported:
            return []
        return list(map(pinned, self.trainer.builder.weight_sources()))

    def _write(self) -> None:
        trainer = self.trainer
        classes = trainer.settings.scenario.classes
        write_model(trainer.folder.model, trainer.final_model(), classes, trainer.plan.learned)
        trainer.folder.write_results(trainer.results)  # last, since it marks the run as finished
