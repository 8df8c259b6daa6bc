"""Fills the score matrix, a row after each task."""

import logging

from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.hooks import TrainerHook
from mmclad.registry import HOOKS
from mmclad.runs.weights import write_model

logger = logging.getLogger(__name__)


@HOOKS.register_module()
class DomainScoresHook(TrainerHook[DetectionTrainer]):
    """Scores every domain, and stores the model and the predictions behind each row."""

    def score_task(self) -> None:
        trainer, scorer = self.trainer, self.trainer.scorer
        flat = scorer.score(trainer.model, trainer.on_images(f'{trainer.title}: scoring'))
        trainer.scores.append(scorer.metric.scores)
        row = [score and round(score, 2) for score in (cell[scorer.spec.metric] for cell in scorer.metric.scores)]
        logger.debug('%s after %s: %s', scorer.spec.metric, trainer.stage.name, row)
        trainer.call_hook('after_scores', flat, trainer.record.steps[trainer.task])
        trainer.ranks.on_main(self._write_row)

    def after_last_task(self) -> None:
        trainer, plan = self.trainer, self.trainer.plan
        trainer.results |= trainer.scorer.results(trainer.settings.scenario, plan.rows, plan.known, trainer.scores)

    def _write_row(self) -> None:
        trainer, folder, row = self.trainer, self.trainer.folder, self.trainer.task
        plan, classes = trainer.plan, trainer.settings.scenario.classes
        trainer.scorer.save_predictions(folder, row)
        known_classes, learned = classes[: plan.class_counts[row]], plan.learned[: plan.known + row]
        write_model(folder.task_model(row), trainer.model, known_classes, learned)
