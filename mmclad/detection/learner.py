"""One task's training: the detector with further losses added, and the loop that steps it."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from mmdet.models import BaseDetector, BatchSyncRandomResize, YOLOXHead
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mmclad.datasets.frame_dataset import PackedImage
from mmclad.datasets.loading import iterate
from mmclad.detection.plans import Stage
from mmclad.engine.distributed import Ranks
from mmclad.engine.method_set import own_parameters
from mmclad.engine.runner import StepLoop, diverged
from mmclad.methods import Batch, Method
from mmclad.methods.distillation import Distiller
from mmclad.methods.pixels import hide_ignored
from mmclad.registry import LOOPS, MODELS
from mmclad.seeding import derive_seed, reseed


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


@LOOPS.register_module()
class TaskLoop(StepLoop):
    """An iteration is one optimizer step, made of ``accumulation`` passes over parts of its batch."""

    def __init__(
        self, runner: Runner, dataloader: DataLoader, stage: Stage, first_step: int, accumulation: int, ranks: Ranks
    ) -> None:
        super().__init__(runner, dataloader, first_step, stage.steps, stage.epoch_length)
        self.stage = stage
        self._accumulation = accumulation
        self._ranks = ranks

    def run(self) -> nn.Module:
        with closing(self._load_batches()) as self._batches:
            return super().run()

    def run_step(self) -> None:
        with self._ranks.sharing_errors():
            batch = next(self._batches)
        runner = self.runner
        data_batch = pseudo_collate(batch)
        runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=data_batch)
        reseed(derive_seed(runner.seed, 'step', self.stage.index, self.iter, self._ranks.rank))
        losses: dict[str, Tensor] = {}
        for part in range(self._accumulation):
            share = pseudo_collate(batch[part :: self._accumulation])
            for name, value in runner.model.train_step(share, runner.optim_wrapper).items():
                losses[name] = losses.get(name, 0) + value.detach() / self._accumulation
        values = torch.stack([value.float() for value in losses.values()]).tolist()  # the host waits only once
        outputs = dict(zip(losses, values, strict=True))
        with self._ranks.sharing_errors():
            if not math.isfinite(outputs['loss']):
                images = ', '.join(packed['data_samples'].get('img_path', '?') for packed in batch)
                raise diverged(outputs, f'step {self.iter + 1} of task "{self.stage.name}"', images)
        shares = self._ranks.gather(outputs)
        outputs = {name: sum(share[name] for share in shares) / len(shares) for name in list(outputs)}
        runner.call_hook('after_train_iter', batch_idx=self.iter, data_batch=data_batch, outputs=outputs)

    def _load_batches(self) -> Generator[list[PackedImage], None, None]:
        """Workers have copies of the pipeline, so they start at the first step, and again if a hook swaps it."""
        loader = self.dataloader
        while True:
            pipeline = loader.dataset.pipeline
            loader.batch_sampler.steps = range(self.iter, self.max_iters)
            with iterate(loader) as batches:
                while loader.dataset.pipeline is pipeline:
                    yield next(batches)
