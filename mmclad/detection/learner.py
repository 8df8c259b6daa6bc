"""The module that a Runner trains and DDP wraps: a detector, with further losses added to its own."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mmdet.models import BaseDetector, BatchSyncRandomResize, YOLOXHead
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import Tensor

from mmclad.engine.method_set import own_parameters
from mmclad.methods import Batch, Method
from mmclad.methods.distiller import Distiller
from mmclad.methods.pixels import hide_ignored
from mmclad.registry import MODELS


@MODELS.register_module()
class DetectionLearner(BaseModel):
    """Lets methods watch the detector's forward pass and add losses to it, which a hook cannot do."""

    def __init__(self, detector: BaseDetector, methods: Sequence[Method | Distiller]) -> None:
        super().__init__(detector.data_preprocessor)
        self.detector = detector
        self.methods = methods
        self.method_parameters = own_parameters(methods, detector)

    def __getattr__(self, name: str) -> Any:
        """MMDetection's hooks expect the Runner's model to be the detector."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__('detector'), name)

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = 'loss') -> Any:
        """As the detector's, with the methods' terms among its losses."""
        if mode != 'loss':
            return self.detector(inputs, data_samples, mode=mode)
        batch = Batch.of_samples(inputs, data_samples)
        for method in self.methods:
            if isinstance(method, Method):
                method.prepare(batch)
        hide_ignored(self.detector, batch)
        with ExitStack() as watching:
            for method in self.methods:
                watching.enter_context(method.watch())
            losses = self.detector(inputs, data_samples, mode=mode)
        for method in self.methods:
            for name, term in method.losses(batch).items():
                key = f'loss_{name}'  # MMEngine sums only keys that contain "loss"
                losses[key] = losses[key] + term if key in losses else term
        return losses


class YOLOXStateHook(Hook):
    """Makes what YOLOX keeps outside its weights survive a resume, and end with its task."""

    priority = 'HIGHEST'

    def __init__(self, detector: BaseDetector) -> None:
        self._resizers = [module for module in detector.modules() if isinstance(module, BatchSyncRandomResize)]
        self._heads = {module: module.use_l1 for module in detector.modules() if isinstance(module, YOLOXHead)}

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._resizers:
            checkpoint['input_sizes'] = [resizer._input_size and [*resizer._input_size] for resizer in self._resizers]

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        for resizer, size in zip(self._resizers, checkpoint.get('input_sizes', ()), strict=False):
            resizer._input_size = size and tuple(size)

    def after_train(self, runner: Runner) -> None:
        for resizer in self._resizers:
            resizer._input_size = None
        for head, uses_l1 in self._heads.items():
            head.use_l1 = uses_l1
