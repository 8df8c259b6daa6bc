"""What the CLAD-D challenge asks of a finished run."""

import logging
from collections.abc import Sequence
from typing import Any

from mmclad.datasets.frames import distinct_frames
from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.hooks import TrainerHook
from mmclad.evaluation.detections import Detections
from mmclad.files import write_json
from mmclad.methods import Method
from mmclad.models.weights.pretrained import pretraining_of
from mmclad.registry import HOOKS
from mmclad.runs.results import rules_verdict

logger = logging.getLogger(__name__)

_MOST_MEMORY = 250
_ALLOWED_PRETRAINING = ('none', 'imagenet-1k', 'coco')


@HOOKS.register_module()
class ChallengeHook(TrainerHook[DetectionTrainer]):
    """Says whether the run kept the rules, and predicts each test file that has no labels."""

    def after_last_task(self) -> None:
        trainer, plan = self.trainer, self.trainer.plan
        pretraining = pretraining_of(plan.weight_sources(trainer.builder), trainer.settings.pretraining)
        trainer.results['rules'] = challenge_rules(trainer.methods, pretraining, plan.broken_rules)
        self._predict_unlabelled()

    def _predict_unlabelled(self) -> None:
        """One file of predictions for each annotation file, as a challenge server takes them."""
        trainer, unlabelled = self.trainer, self.trainer.plan.only_predicted
        for number, ann_file in enumerate(dict.fromkeys(split.ann_file for split in unlabelled)):
            splits = [split for split in unlabelled if split.ann_file == ann_file]
            frames = distinct_frames(frame for split in splits for frame in split.frames)
            found = trainer.scorer.detect(trainer.model, frames, trainer.on_images('predicting test'))
            if trainer.ranks.is_main:
                path = trainer.folder.unlabelled_file(number)
                write_json(path, Detections.join(found).to_coco(frames, splits[0].category_ids))
                logger.info('The predictions for %s are in %s.', ann_file.name, path)


def challenge_rules(methods: Sequence[Method], pretraining: str | None, broken: Sequence[str]) -> dict[str, Any]:
    """The ``rules`` of the results. ``broken`` has those that the plan itself breaks."""
    memory = sum(method.memory_size for method in methods)
    if memory > _MOST_MEMORY:
        broken = [*broken, f'its memory of {memory} is over {_MOST_MEMORY}']
    return dict(rules_verdict(broken, pretraining, _ALLOWED_PRETRAINING), memory=memory)
