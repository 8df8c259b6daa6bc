"""The registries for mmclad's parts and its users'. docs/extending.md says what goes in them."""

from collections.abc import Mapping
from typing import Any

import mmengine.registry
from mmengine.registry import Registry

from mmclad.errors import InputError, as_input_error, suggestion


class _ChildRegistry(Registry):
    """Also lists each part in its MMEngine parent, so that a config of any scope finds it without ``mmclad.``."""

    def __init__(self, parent: Registry) -> None:
        super().__init__(parent.name, parent=parent, scope='mmclad', locations=['mmclad.components'])

    def _register_module(self, module: type, module_name: str | list[str] | None = None, force: bool = False) -> None:
        self.parent.register_module(module_name, force, module)
        super()._register_module(module, module_name, force)


def _build(cfg: Mapping[str, Any], registry: Registry) -> Any:
    """MMEngine's build function would look for this registry under the default scope, which is MMDetection's."""
    if not isinstance(cfg, Mapping) or not isinstance(name := cfg.get('type'), str):
        raise InputError(f"A {registry.name} is given as dict(type='Name', ...), and not as {cfg!r}.")
    if name not in registry.module_dict:
        advice = suggestion(name, registry.module_dict)
        raise InputError(f'There is no {registry.name} "{name}". {advice} Your own needs its module in custom_imports.')
    with as_input_error(name):
        return registry.module_dict[name](**{key: value for key, value in cfg.items() if key != 'type'})


# MMDetection's kinds of part.
DATASETS = _ChildRegistry(mmengine.registry.DATASETS)
DATA_SAMPLERS = _ChildRegistry(mmengine.registry.DATA_SAMPLERS)
HOOKS = _ChildRegistry(mmengine.registry.HOOKS)
LOOPS = _ChildRegistry(mmengine.registry.LOOPS)
MODELS = _ChildRegistry(mmengine.registry.MODELS)
METRICS = _ChildRegistry(mmengine.registry.METRICS)
OPTIMIZERS = _ChildRegistry(mmengine.registry.OPTIMIZERS)

# The kinds that continual learning adds.
METHODS = Registry('method', _build, scope='mmclad')
AUGMENTATIONS = Registry('augmentation', _build, scope='mmclad')
ADAPTERS = Registry('adapter', _build, scope='mmclad')
POLICIES = Registry('selection policy', _build, scope='mmclad')
DISTILLATION_LOSSES = Registry('distillation loss', _build, scope='mmclad')
