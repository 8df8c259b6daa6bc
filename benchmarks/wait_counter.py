"""Counts how often the host waits for the device. On a CPU, it counts the calls at which it would wait for a GPU."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from mmclad.files import write_json

_READS = ('tolist', 'numpy', '__array__', 'cpu')
_INDEXING = ('index', 'index_put', 'index_put_', '_index_put_impl_')
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@HOOKS.register_module()
class WaitCountHook(Hook):
    """Writes the waits of the last step, from the loaded batch to the logged losses, to a JSON file."""

    priority = 'HIGHEST'

    def __init__(self, out: str) -> None:
        self._out = Path(out)
        self._counting = ExitStack()

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.iter == runner.max_iters - 1:
            self._waits = self._counting.enter_context(counting_waits(runner.model))

    def after_step(self, runner: Any) -> None:
        if runner.iter == runner.max_iters:
            self._counting.close()
            write_json(self._out, dict(self._waits))


@contextmanager
def counting_waits(model: nn.Module) -> Iterator[Counter[str]]:
    """Gives the waits by cause, which are complete once the block has ended."""
    waits: Counter[str] = Counter()
    if next(model.parameters()).is_cuda:
        with _reported_by_cuda(waits):
            yield waits
    else:
        with _Transfers(model, waits) as transfers, _DataDependence(transfers, waits):
            yield waits


@contextmanager
def _reported_by_cuda(waits: Counter[str]) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        torch.cuda.set_sync_debug_mode('warn')
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    syncs = (warning for warning in caught if 'called a synchronizing' in str(warning.message))
    waits.update(f'{Path(warning.filename).name}:{warning.lineno}' for warning in syncs)


class _Transfers(TorchFunctionMode):
    """Follows which tensors would be on the GPU, and counts the blocking copies to and from it.

    Those are the model's tensors, the ones that are made on a device or sent to one, and all that comes of them.
    """

    def __init__(self, model: nn.Module, waits: Counter[str]) -> None:
        self._on_device = WeakIdKeyDictionary()
        self._waits = waits
        self._place([*model.parameters(), *model.buffers()])
        self.is_device_call = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, '__name__', '')
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        self.is_device_call = any(isinstance(leaf, torch.device) or self._has(leaf) for leaf in leaves)
        result = func(*args, **kwargs)
        if not self.is_device_call:
            return result
        is_upload = name == 'to' and not self._has(args[0])
        if self._blocks(name, args, is_upload) and not kwargs.get('non_blocking'):
            self._waits[name] += 1
        if is_upload or name == 'cpu':
            result = result.clone()  # on a CPU it is the same tensor, which has not moved
        if name != 'cpu':
            self._place(tree_leaves(result))
        return result

    def _blocks(self, name: str, args: Any, is_upload: bool) -> bool:
        if name in ('__getitem__', '__setitem__'):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(isinstance(index, list) or self._lacks(index) for index in indices)
        if name == 'copy_':
            return self._lacks(args[0]) or self._lacks(args[1])
        if name in ('tensor', 'as_tensor'):
            return not self._has(args[0])
        return is_upload or name in (*_READS, 'new_tensor')

    def _place(self, values: list[Any]) -> None:
        self._on_device.update({value: True for value in values if isinstance(value, Tensor)})

    def _has(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._on_device

    def _lacks(self, value: Any) -> bool:
        """A single number on the host travels as an argument of the kernel."""
        return isinstance(value, Tensor) and value.ndim > 0 and value not in self._on_device


class _DataDependence(TorchDispatchMode):
    """Counts the operators that give a number, or a tensor whose shape depends on the values. It sees backward too."""

    def __init__(self, transfers: _Transfers, waits: Counter[str]) -> None:
        super().__init__()
        self._transfers = transfers
        self._waits = waits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _INDEXING:
            has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            # torch turns a mask that is given one number into masked_fill.
            waits = has_mask and not (name != 'index' and len(args[1]) == args[2].numel() == 1)
        else:
            waits = name == 'nms' or bool(_DEPENDS_ON_DATA.intersection(func.tags))
        if waits and self._transfers.is_device_call:
            self._waits[name] += 1
        with torch._C.DisableTorchFunction():  # or `_Transfers` would see the inside of the call
            return func(*args, **kwargs or {})
