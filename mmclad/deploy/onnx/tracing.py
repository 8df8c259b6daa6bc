"""Helps torch's tracing exporter over what it cannot do by itself."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mmclad.errors import InputError

OPSET = 17
_YOLOS_RESIZERS = ('InterpolateInitialPositionEmbeddings', 'InterpolateMidPositionEmbeddings')


@contextmanager
def tracing() -> Iterator[None]:
    """Within the block the exporter is quiet and knows two more operators. Its failure becomes a short message."""
    operators: dict[str, Callable[..., Any]] = {'aten::mT': _matrix_transpose, 'aten::movedim': _move_axis}
    for name, symbolic in operators.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter('ignore')  # it warns of each size that it takes as fixed, and all are
            yield
    except Exception as error:
        cause = str(error).partition('\n')[0].partition('[Caused by')[0].strip()  # the rest is a dump of the graph
        raise InputError(f'Cannot export the model as ONNX: {type(error).__name__}: {cause}') from error
    finally:
        for name in operators:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)


def with_known_shape(tensor: Tensor) -> Tensor:
    """The same tensor. The exporter loses track of shapes, and needs them for some operators."""
    return tensor.reshape([int(side) for side in tensor.shape])


def fix_position_encodings(model: nn.Module) -> None:
    """Have each ViT of ``transformers`` resize its position encodings once, since runtimes lack some ways to."""
    for module in model.modules():
        if resize := getattr(module, 'interpolate_pos_encoding', None):
            module.interpolate_pos_encoding = _once_for_each_size(resize)  # type: ignore[assignment]
        elif type(module).__name__ in _YOLOS_RESIZERS:
            module.forward = _once_for_each_size(module.forward)


def _once_for_each_size(resize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    kept: dict[tuple[int, ...], Tensor] = {}

    def resized(*arguments: Any) -> Tensor:
        # The last arguments are a height and a width, or a pair of them.
        size = tuple(map(int, arguments[-1] if isinstance(arguments[-1], tuple | list) else arguments[-2:]))
        if size not in kept:
            kept[size] = resize(*arguments)
        return kept[size]

    return resized


def _matrix_transpose(graph: Any, value: Any) -> Any:
    *batch, rows, columns = range(value.type().dim())
    return graph.op('Transpose', value, perm_i=[*batch, columns, rows])


def _move_axis(graph: Any, value: Any, *places: Any) -> Any:
    """torch's translation gives an invalid graph for an axis that is counted from the end."""
    order = list(range(value.type().dim()))
    sources, targets = ((place.node().t('value').flatten() % len(order)).tolist() for place in places)
    order = [axis for axis in order if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return graph.op('Transpose', value, perm_i=order)
