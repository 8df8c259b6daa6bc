"""MMEngine's Runner and its loop, as the engine uses them for a task or a stream."""

import copy
import math
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from mmdet.models import BaseRoIExtractor, BBoxHead, TOODHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.config import Config, ConfigDict
from mmengine.hooks import CheckpointHook, EMAHook, Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.registry import DefaultScope
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mmclad.compat.ops import is_compiled_op
from mmclad.config.schema import TuningSpec, as_list
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, MmcladError, as_input_error
from mmclad.registry import LOOPS
from mmclad.speedups.switches import gains_from_amp, has_bfloat16, tune_optimizer

# The engine saves, shuffles and scores itself.
_REPLACED_HOOKS = dict(checkpoint=None, sampler_seed=None)


class Bfloat16OptimWrapper(OptimWrapper):
    """Trains in bfloat16, which needs no loss scaling. Unlike MMEngine's AmpOptimWrapper, it works on a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            yield


def with_amp(optim_wrapper: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The config of an optimizer wrapper that trains in mixed precision on this device, if that is quicker."""
    if device.type == 'cuda' and (optim_wrapper['type'] == 'AmpOptimWrapper' or not has_bfloat16(device)):
        return {**optim_wrapper, 'type': 'AmpOptimWrapper'}
    plain = {key: value for key, value in optim_wrapper.items() if key not in ('loss_scale', 'dtype')}
    return {**plain, 'type': Bfloat16OptimWrapper if gains_from_amp(device) else OptimWrapper}


def keep_boxes_in_float32(detector: nn.Module) -> None:
    """Keep anchors and RoIs out of the features' type, since in bfloat16 1101 to 1107 are all 1104.

    mmcv's ops run in float32 too: their kernels have no bfloat16, and most of them take positions.
    """
    float32_layers = set(getattr(detector, 'float32_layers', ()))
    for module in detector.modules():
        if isinstance(module, TOODHead):  # it calls an op as a function
            module.deform_sampling = partial(_in_float32, module, 'deform_sampling')
        if module in float32_layers or is_compiled_op(module):
            module.forward = partial(_in_float32, module, 'forward')
        elif isinstance(module, BaseRoIExtractor):
            module.register_forward_pre_hook(lambda module, inputs: _to_float32(inputs))
        elif isinstance(module, BaseDenseHead | BBoxHead):
            module.register_forward_hook(lambda module, inputs, outputs: _to_float32(outputs))


def _in_float32(module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    with torch.autocast(device.type, enabled=False):
        return getattr(type(module), method)(module, *_to_float32(args), **_to_float32(kwargs))


def _to_float32(nested: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, nested)


class StepLoop(BaseLoop):
    """Goes from any step to the last one. Beside MMEngine's hook points it calls ``after_step``."""

    def __init__(self, runner: Runner, dataloader: Any, first_step: int, steps: int, epoch_length: int) -> None:
        super().__init__(runner, dataloader)
        self.epoch_length = epoch_length
        self.max_iters = steps
        self.max_epochs = math.ceil(steps / epoch_length)
        self.iter = first_step
        self.epoch = first_step // epoch_length

    def run(self) -> nn.Module:
        """Train to the last step."""
        runner = self.runner
        first_step = self.iter
        runner.optim_wrapper.initialize_count_status(runner.model, 0, -1)  # it counts passes, which is not `iter`
        runner.call_hook('before_train')
        runner.model.train()
        while self.iter < self.max_iters:
            if self.iter == first_step or self.iter % self.epoch_length == 0:
                runner.call_hook('before_train_epoch')
            self.run_step()
            self.iter += 1
            if self.iter % self.epoch_length == 0:
                runner.call_hook('after_train_epoch')
                self.epoch += 1
            runner.call_hook('after_step')
        runner.call_hook('after_train')
        return runner.model

    @abstractmethod
    def run_step(self) -> None:
        """Train on one batch, between the hook points ``before_train_iter`` and ``after_train_iter``."""


def diverged(losses: Mapping[str, float], place: str, images: str) -> MmcladError:
    """The error for a step whose loss is not finite."""
    terms = ', '.join(f'{name} = {value}' for name, value in losses.items() if not math.isfinite(value))
    return MmcladError(
        f'The loss is NaN or infinite at {place} ({terms}), on {images}. '
        'Checkpoints from before it are whole. Lower the learning rate, or set optim_wrapper.clip_grad.'
    )


class ManagedRunner(Runner):
    """Trains a model that already has its weights. It shares the run's log and writes nothing else."""

    param_schedulers: Any  # their configs at first, and the schedulers once training starts

    def __init__(
        self,
        config: ConfigDict,
        learner: nn.Module,
        loader: Any,
        loop: dict[str, Any],
        ranks: Ranks,
        amp: bool,
        tuning: TuningSpec,
    ) -> None:
        """``config`` has MMEngine's sections, and ``loop`` is the config of a ``StepLoop``."""
        self._ranks = ranks
        sections = copy.deepcopy(config)  # MMEngine changes the configs that it is given
        # A CPU's kernels are made deterministic in any case.
        is_deterministic = ranks.device.type == 'cuda' and (config.get('randomness') or {}).get('deterministic', False)
        with as_input_error('Cannot set up training'):
            tune_optimizer(sections.optim_wrapper, tuning, ranks.device)
            super().__init__(
                model=learner,
                work_dir=config.work_dir,
                train_dataloader=loader,
                train_cfg={},  # the Runner would copy the loop's config, with all its frames
                optim_wrapper=with_amp(sections.optim_wrapper, ranks.device) if amp else sections.optim_wrapper,
                default_hooks={**sections.default_hooks, **_REPLACED_HOOKS},
                custom_hooks=sections.custom_hooks,
                launcher='pytorch' if ranks.world_size > 1 else 'none',
                env_cfg=sections.env_cfg,
                log_processor={**(sections.get('log_processor') or {}), 'by_epoch': False},
                visualizer=dict(type=Visualizer),
                default_scope=config.default_scope,
                randomness=dict(seed=config.seed, deterministic=is_deterministic),
                experiment_name=uuid.uuid4().hex[:8],
                cfg=Config(copy.deepcopy(config), format_python_code=False),
            )
            self._train_loop = LOOPS.build(dict(loop, runner=self, dataloader=loader))
            self.param_schedulers = _schedulers(sections.param_scheduler, self._train_loop) or None
        for hook in self.hooks:
            if isinstance(hook, CheckpointHook | EMAHook):
                raise InputError(f'{type(hook).__name__} does not work across tasks. Take it out of the config.')

    def training_state(self) -> dict[str, Any]:
        """All that resuming in the middle of this task needs, beside the weights."""
        hooks: dict[str, Any] = {}
        self.call_hook('before_save_checkpoint', checkpoint=hooks)
        # OneCycleLR's state has a function, which a checkpoint may not hold and which its config gives again.
        schedulers = [
            {key: value for key, value in scheduler.state_dict().items() if not callable(value)}
            for scheduler in self.param_schedulers or []
        ]
        return dict(optimizer=self.optim_wrapper.state_dict(), schedulers=schedulers, hooks=hooks)

    def train_from(self, state: dict[str, Any], hooks: Sequence[Hook]) -> None:
        """Train to the task's end, from a ``training_state`` unless that is empty."""
        self._state = state
        for hook in hooks:
            self.register_hook(hook)
        try:
            self.train()
        finally:
            # MMEngine would keep these for ever.
            for singletons in (MessageHub, DefaultScope, Visualizer):
                singletons._instance_dict.pop(self.experiment_name, None)

    def load_or_resume(self) -> None:
        """Take up the state that ``train_from`` was given. The Runner calls this once the optimizer exists."""
        if self._state:
            self.optim_wrapper.load_state_dict(self._state['optimizer'])
            for scheduler, state in zip(self.param_schedulers or [], self._state['schedulers'], strict=True):
                scheduler.load_state_dict(state)
            self.call_hook('after_load_checkpoint', checkpoint=self._state['hooks'])

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        """Wrap the model in DDP, on a CPU too."""
        if self._ranks.world_size == 1:
            return model
        # Looking for unused parameters lets a rank have a batch without objects. It also stops DDP from regrouping
        # its buckets after the first step, which would change the order of sums after a resume.
        device_ids = [self._ranks.device.index] if self._ranks.device.type == 'cuda' else None
        return MMDistributedDataParallel(
            model, device_ids=device_ids, broadcast_buffers=False, find_unused_parameters=True
        )

    def build_optim_wrapper(self, optim_wrapper: Any) -> OptimWrapper:
        """As the Runner's, with a mistake reported as one in the config."""
        with as_input_error('optim_wrapper'):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        """As the Runner's, with a mistake reported as one in the config."""
        with as_input_error('param_scheduler'):
            schedulers = super().build_param_scheduler(scheduler)
        for built in schedulers:
            if getattr(built, 'need_val_args', False):
                raise InputError(f'{type(built).__name__} would never act, since nothing is scored within a task.')
        return schedulers

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """The run's logger, in place of a new one."""
        return MMLogger.get_current_instance()

    @property
    def timestamp(self) -> str:
        """The name of the log folder, which a Runner takes from this."""
        return 'logs'

    def _init_model_weights(self) -> None:
        """Does nothing, since it would overwrite what was loaded and learned."""

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        """Does nothing, since the run logs its versions once."""

    def dump_config(self) -> None:
        """Does nothing, since the run folder has the config."""


def _schedulers(configs: Any, loop: StepLoop) -> list[dict[str, Any]]:
    """A scheduler without an `end` runs to the last step, so one that begins after that is left out."""
    steps = loop.max_iters
    epochs = loop.max_epochs
    epoch_length = loop.epoch_length
    return [
        dict(config, epoch_length=epoch_length)
        for config in as_list(configs)
        if 'end' in config or config.get('begin', 0) < (epochs if config.get('by_epoch', True) else steps)
    ]
