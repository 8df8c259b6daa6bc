"""Builds a config's methods, makes the calls that both tracks have, and stores their state. It knows none by name."""

import difflib
import inspect
import io
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mmclad.errors import InputError, listing
from mmclad.registry import METHODS
from mmclad.seeding import derive_seed, reseed

Kind = TypeVar('Kind')

# The keys under which a stored state has a method's own layers, and a NumPy array.
_LAYERS = '__layers__'
_NUMPY = '__numpy__'
# What other libraries call a hook, and ours for it.
_OTHER_NAMES = dict(
    before_task='start_task',
    before_train='start_task',
    task_start='start_task',
    after_task='end_task',
    after_train='end_task',
    task_end='end_task',
    before_train_iter='prepare',
    after_train_iter='after_step',
    extra_losses='losses',
    penalty='losses',
)


def build_methods(configs: Sequence[dict[str, Any]], kind: type[Kind], track: str) -> list[Kind]:
    """Build methods from their configs. ``kind`` is the base class of those that the track can use."""
    fitting = [name for name, method in METHODS.module_dict.items() if issubclass(method, kind)]
    for config in configs:
        if config.get('type') in METHODS.module_dict.keys() - set(fitting):
            raise InputError(f'The method {config["type"]} is not for {track}. These are: {listing(fitting, 30)}.')
    methods = list(map(METHODS.build, configs))
    for method in methods:
        _refuse_misspelt_calls(type(method), kind)
    return methods


def _refuse_misspelt_calls(own: type, base: type) -> None:
    """A function that looks like one of the base's calls, and that its own class never uses, would never run."""
    functions = {
        name: value
        for ancestor in reversed(own.__mro__)
        if issubclass(ancestor, base)
        for name, value in vars(ancestor).items()
        if inspect.isfunction(value)
    }
    used = {name for function in functions.values() for name in _names_in(inspect.unwrap(function).__code__)}
    calls = [name for name, value in vars(base).items() if inspect.isfunction(value)]
    for name in functions.keys() - used - set(calls):
        if name.startswith('_'):
            continue
        meant = _OTHER_NAMES.get(name.removeprefix('on_'))
        close = [meant] if meant in calls else difflib.get_close_matches(name, calls, n=1, cutoff=0.75)
        if close or re.match(r'(before|after|on)_', name):
            advice = f'Did you mean "{close[0]}"?' if close else f'The calls are: {listing(calls, 30)}.'
            raise InputError(
                f'Nothing calls "{name}" of the method {own.__name__}. {advice} If it is a helper, start it with _.'
            )


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def seeded(methods: Sequence[Kind], seed: int, *place: int | str) -> Iterator[tuple[Kind, int]]:
    """Each method with its seed for one call, which the global generators have been given. All ranks get the same."""
    for method in methods:
        # By name and not by position, so that adding a method does not change what another one draws.
        reseed(method_seed := derive_seed(seed, type(method).__name__, *place))
        yield method, method_seed


def configure_model(methods: Sequence[Any], model: dict[str, Any], seed: int) -> None:
    """Let each method change the model's config in place."""
    for method, _ in seeded(methods, seed, 'configure'):
        with _naming_in_errors(method):
            method.configure_model(model)


def set_up_methods(methods: Sequence[Any], run: object, states: Sequence[dict[str, Any]], seed: int) -> None:
    """Show each method its run. ``states`` are those of a checkpoint, or empty."""
    for index, (method, _) in enumerate(seeded(methods, seed, 'setup')):
        method.run = run
        with _naming_in_errors(method):
            method.setup()
        if states:
            restore_state(method, states[index], method.load_state_dict)
        method._rebuilt_layers = set(_layers(method))


def own_parameters(methods: Sequence[Any], model: nn.Module) -> nn.ParameterList:
    """The parameters of the methods' own layers, for the optimizer. The layers move to the model's device."""
    device = next(model.parameters()).device
    found: dict[int, Tensor] = {}
    for method in methods:
        for tensor in _layers(method).values():
            tensor.data = tensor.data.to(device)
            if tensor.requires_grad:
                found[id(tensor)] = tensor
    return nn.ParameterList(found.values())


def _layers(method: Any) -> dict[str, Tensor]:
    """The tensors of the modules and parameters that a method holds and that learn. A teacher is in eval mode."""
    run = getattr(method, 'run', None)
    model = getattr(run, 'detector', None) or getattr(run, 'model', None)
    if model is None:
        return {}
    tensors: dict[str, Tensor] = {}
    for path, held in pytree.tree_flatten_with_path(vars(method))[0]:
        if isinstance(held, nn.Parameter) and held.requires_grad:
            tensors[pytree.keystr(path)] = held
        elif isinstance(held, nn.Module) and _learns(held) and not isinstance(held, type(model)):
            tensors |= held.state_dict(prefix=pytree.keystr(path), keep_vars=True)
    of_model = set(map(id, model.state_dict(keep_vars=True).values())) if tensors else set()
    return {name: tensor for name, tensor in tensors.items() if id(tensor) not in of_model}


def _learns(module: nn.Module) -> bool:
    return module.training and any(parameter.requires_grad for parameter in module.parameters())


def check_layers_are_saved(methods: Sequence[Any]) -> None:
    """Refuse a layer that a resumed run would be without."""
    for method in methods:
        late = {name: tensor for name, tensor in _layers(method).items() if name not in method._rebuilt_layers}
        leaves = pytree.tree_leaves(method.state_dict()) if late else ()
        saved = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        for name, tensor in late.items():
            if not any(tensor.shape == other.shape and tensor.cpu().equal(other.cpu()) for other in saved):
                raise InputError(
                    f'The method {type(method).__name__} makes its layer {name} after setup(), so a resumed run would '
                    'lack it. Make it in setup(), or put it in state_dict() and make it again in load_state_dict().'
                )


def stored_state(method: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A method's state with its layers, and with NumPy's arrays as tensors, which load without running code."""
    if any(isinstance(leaf, np.ndarray | np.generic) for leaf in pytree.tree_leaves(state)):
        state = pytree.tree_map_only((np.ndarray, np.generic), _packed, state)
    if layers := _layers(method):
        state = {**state, _LAYERS: {name: tensor.detach().cpu() for name, tensor in layers.items()}}
    return state


def restore_state(method: Any, stored: dict[str, Any], load: Callable[[dict[str, Any]], None]) -> None:
    """Undo ``stored_state``. ``load`` takes the method's own part."""
    state = {key: value for key, value in stored.items() if key != _LAYERS} if _LAYERS in stored else stored
    if any(map(_is_packed, pytree.tree_leaves(state, _is_packed))):
        state = pytree.tree_map(lambda leaf: _unpacked(leaf) if _is_packed(leaf) else leaf, state, is_leaf=_is_packed)
    load(state)
    layers = stored.get(_LAYERS, {})
    for name, tensor in _layers(method).items():
        if name in layers and layers[name].shape == tensor.shape:
            tensor.data.copy_(layers[name])


def check_loadable(methods: Sequence[Any], states: Sequence[dict[str, Any]]) -> None:
    """Refuse a state when it is saved, and not when a resume finds that it is not safe to load."""
    for method, state in zip(methods, states, strict=True):
        outline = io.BytesIO()
        try:
            torch.save(pytree.tree_map_only(Tensor, lambda _: None, state), outline)
            outline.seek(0)
            torch.load(outline, weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            kind = re.search(r'GLOBAL ([\w.]+)', str(error))
            raise InputError(
                f'The state of the method {type(method).__name__} holds {kind[1] if kind else "an object"}, which '
                'cannot be stored safely. Use tensors, NumPy arrays and plain values, in lists and dictionaries.'
            ) from error


def _packed(array: Any) -> Any:
    if array.dtype.hasobject or array.dtype.fields:
        return array  # `check_loadable` refuses it
    content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return {_NUMPY: content, 'dtype': array.dtype.str, 'shape': array.shape, 'is_scalar': np.isscalar(array)}


def _is_packed(node: Any) -> bool:
    return isinstance(node, dict) and _NUMPY in node


def _unpacked(packed: dict[str, Any]) -> Any:
    array = np.frombuffer(packed[_NUMPY].numpy().tobytes(), packed['dtype']).reshape(packed['shape']).copy()
    return array[()] if packed['is_scalar'] else array


@contextmanager
def _naming_in_errors(method: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f'The method {type(method).__name__} cannot run. {error}') from error
