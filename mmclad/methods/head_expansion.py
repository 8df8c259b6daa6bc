"""Parts of the winning CLAD-D entries: separate box heads for an unfamiliar task, and softer scores."""

import logging
from typing import Any

from mmdet.models import Shared2FCBBoxHead
from mmengine.structures import InstanceData
from pydantic import NonNegativeFloat, PositiveFloat, validate_call
from torch import Tensor

from mmclad.config.schema import as_list
from mmclad.errors import InputError
from mmclad.methods import Method, Task
from mmclad.models.expanding_rcnn import appearance
from mmclad.registry import METHODS, MODELS

logger = logging.getLogger(__name__)


@METHODS.register_module()
class HeadExpansion(Method):
    """Gives a task new box heads if it looks unlike all earlier ones.

    ``threshold`` is a distance between mean appearances, in units of the preprocessor's ``std``.
    """

    learns_new_classes = False

    @validate_call
    def __init__(self, threshold: NonNegativeFloat = 1.0) -> None:
        self._threshold = threshold

    def configure_model(self, model: dict[str, Any]) -> None:
        if model['type'] not in ('FasterRCNN', 'CascadeRCNN', 'ExpandingRCNN'):
            raise InputError(f'It needs FasterRCNN or CascadeRCNN, and the model is {model["type"]}.')
        model['type'] = 'ExpandingRCNN'

    def start_task(self, task: Task) -> None:
        detector = self.run.detector
        detector.add_domain(detector.domains.new_tensor(task.describe(appearance).mean(axis=0)), self._threshold)
        logger.debug('%s uses box head %d.', task.name, detector.domain_heads[-1])


@METHODS.register_module()
class Temperature(Method):
    """Divides the class logits by ``temperature`` at test time."""

    idle_in_first_task = True

    @validate_call
    def __init__(self, temperature: PositiveFloat = 2.0) -> None:
        self._temperature = temperature

    def configure_model(self, model: dict[str, Any]) -> None:
        # A cascade's last stage makes the detections, from the mean of all stages' logits.
        head = as_list((model.get('roi_head') or {}).get('bbox_head') or {})[-1]
        if head.get('type') not in ('Shared2FCBBoxHead', 'TemperedBBoxHead'):
            raise InputError(f'It needs a RoI head with a Shared2FCBBoxHead, which this {model["type"]} lacks.')
        head.update(type='TemperedBBoxHead', temperature=self._temperature)


@MODELS.register_module()
class TemperedBBoxHead(Shared2FCBBoxHead):
    """A box head that softens its logits only for detections, so that a teacher's logits stay as they are."""

    def __init__(self, temperature: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.temperature = temperature

    def _predict_by_feat_single(self, roi: Tensor, cls_score: Tensor, *args: Any, **kwargs: Any) -> InstanceData:
        return super()._predict_by_feat_single(roi, cls_score / self.temperature, *args, **kwargs)
