"""Puts pretrained weights into a detector. MMEngine only warns of weights that do not fit, and we refuse them."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.models.backbones.swin import SwinTransformer, swin_converter
from torch import Tensor, nn

from mmclad.config.names import normalize_name
from mmclad.config.schema import as_list
from mmclad.errors import InputError, as_input_error, listing
from mmclad.models.backbones import OPTIONAL_BUFFERS, HubBackbone, TimmBackbone, hub_source, timm_name
from mmclad.models.weights import Weights

logger = logging.getLogger(__name__)
_DERIVED_BUFFERS = re.compile(r'(num_batches_tracked|relative_position_index)$')
# Tags of timm's for weights that are tuned on ImageNet-1K after other data, or taught by a model that saw more.
_MORE_THAN_1K = re.compile(r'(?<!mae_)ft_|in12k|jft|ssld|usi_')
# These are added for detection, so no classifier has them.
_SWIN_OUTPUT_NORMS = re.compile(r'norm\d\.|model\.hidden_states_norms\.')


@dataclass(frozen=True)
class PretrainedPart:
    """A module of a model, and where its pretrained weights come from."""

    module: str
    source: str
    prefix: str | None


def take_pretrained_parts(config: dict[str, Any], module: str = '') -> Iterator[PretrainedPart]:
    """Remove each ``init_cfg`` of type Pretrained from a model config, and yield what it asked for."""
    entries = as_list(config.get('init_cfg') or [])
    if wanted := [entry for entry in entries if entry.get('type') == 'Pretrained']:
        config['init_cfg'] = [entry for entry in entries if entry not in wanted] or None
        yield from (PretrainedPart(module, entry['checkpoint'], entry.get('prefix')) for entry in wanted)
    if config.get('type') == 'TimmBackbone':
        if config.get('pretrained', True) and not wanted:
            yield PretrainedPart(module, hub_source(config['model_name']), None)
    elif config.get('type') == 'HubBackbone':
        if config.get('pretrained', True) and not wanted:
            yield PretrainedPart(module, config['model_name'], None)
    elif config.get('pretrained'):
        raise InputError(f"Give the weights as init_cfg=dict(type='Pretrained', checkpoint={config['pretrained']!r}).")
    for key, child in config.items():
        children = (
            {f'{key}.{index}': item for index, item in enumerate(child)} if isinstance(child, list) else {key: child}
        )
        for name, item in children.items():
            if isinstance(item, dict) and 'type' in item and key != 'init_cfg':
                yield from take_pretrained_parts(item, f'{module}.{name}'.lstrip('.'))


def pretraining_of(sources: Sequence[str], declared: str | None) -> str | None:
    """What these weights were trained on. A config may keep its base's word after it swaps the backbone."""
    if not sources:
        return 'none'
    for source in sources:
        name = timm_name(source)
        if re.search(r'in2[12]k|microsoft/swin-(base|large)', name or source) and source.startswith('hf://'):
            return 'ImageNet-22K'
        if source.startswith('hf://facebook/dinov2'):
            return 'LVD-142M'
        if name and ('in1k' not in name or _MORE_THAN_1K.search(name.partition('.')[2])):
            return f'the data of {name}'
    return declared


def without_pretrained(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of a model config that loads no weights when it is built."""
    config = copy.deepcopy(config)
    list(take_pretrained_parts(config))
    return config


def load_part(detector: nn.Module, part: PretrainedPart, weights: Weights) -> None:
    """Load weights into one module of a detector, whether they are that module's, a classifier's or a detector's."""
    module = detector.get_submodule(part.module)
    tensors = weights.tensors
    optional = set()
    if isinstance(module, SwinTransformer | HubBackbone):
        optional = set(filter(_SWIN_OUTPUT_NORMS.match, module.state_dict()))
    has_original_names = any(key.startswith('layers.') for key in tensors)
    if isinstance(module, SwinTransformer) and module.convert_weights and has_original_names:
        tensors = swin_converter(tensors)
    prefix = (part.prefix or part.module).rstrip('.') + '.'
    within = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    tensors = within if within or part.prefix else tensors
    if isinstance(module, TimmBackbone | HubBackbone) and not tensors.keys() & module.state_dict().keys():
        with as_input_error(f'The weights {weights.source} do not fit the {part.module}'):
            if isinstance(module, TimmBackbone) and hasattr(detector, 'data_preprocessor') and module.out_indices:
                module.fit_input(detector.get_submodule('data_preprocessor'), weights.source)
            tensors = module.from_classifier(tensors)
    load_checked(module, tensors, weights.source, part.module or 'model', optional)


def load_detector(detector: nn.Module, weights: Weights, classes: Sequence[str], class_rows: Mapping[str, int]) -> None:
    """Load a whole detector. Rows of its heads follow the class names, and other classes start afresh.

    Args:
        class_rows: For each tensor that depends on the classes, how many rows it has per class.
    """
    current = detector.state_dict()
    tensors = dict(weights.tensors)
    for key in class_rows.keys() & tensors.keys():
        if tensors[key].shape[1:] != current[key].shape[1:]:
            continue
        spare_rows = len(current[key]) - class_rows[key] * len(classes)
        if weights.classes and len(tensors[key]) == class_rows[key] * len(weights.classes) + spare_rows:
            tensors[key] = _map_rows(key, tensors[key], current[key].clone(), weights.classes, classes, class_rows[key])
        elif len(tensors[key]) != len(current[key]):
            tensors[key] = current[key]
    load_checked(detector, tensors, weights.source, 'model')
    if weights.classes is None:
        if len(classes) > 1 and any(tensors[key] is weights.tensors[key] for key in class_rows.keys() & tensors.keys()):
            raise InputError(
                f'{weights.source} has rows for {len(classes)} classes and does not name them, so they could be in any '
                f'order. Name them in load_from_classes, as in load_from_classes={list(classes)}.'
            )
        logger.info('%s does not name its classes. Rows for another number of them start untrained.', weights.source)
    elif fresh := [name for name in classes if normalize_name(name) not in map(normalize_name, weights.classes)]:
        logger.info('%s does not have the classes %s, which start untrained.', weights.source, listing(fresh))


def load_checked(
    module: nn.Module, tensors: Mapping[str, Tensor], source: str, target: str, optional: set[str] | None = None
) -> None:
    """Load tensors into a module, and refuse them if any is missing, has another shape or is from a deeper network."""
    current = {key: value for key, value in module.state_dict().items() if not key.endswith(OPTIONAL_BUFFERS)}
    missing = [
        key
        for key, value in current.items()
        if value.numel() and key not in tensors and key not in (optional or ()) and not _DERIVED_BUFFERS.search(key)
    ]
    reshaped = [
        f'{key} is {tuple(tensors[key].shape)}, not {tuple(value.shape)}'
        for key, value in current.items()
        if key in tensors and tensors[key].shape != value.shape
    ]
    # A classifier or a later stage may be left over. A further block means a deeper network, such as ResNet-101 for 50.
    names = {name for name, _ in module.named_modules()}
    deeper = [key for key in tensors if key not in current and _first_unknown_part(key, names).isdigit()]
    faults = {'missing': missing, 'of another shape': reshaped, 'from blocks that it does not have': deeper}
    if found := [f'{len(keys)} tensors are {kind} ({listing(keys, 3)})' for kind, keys in faults.items() if keys]:
        raise InputError(
            f'The weights {source} do not fit the {target}: {"; ".join(found)}. Name weights of its architecture.'
        )
    places = {name for name, part in module.named_modules() if isinstance(part, TimmBackbone)}
    extras = {
        key: tensors[key] for key in tensors if key.endswith(OPTIONAL_BUFFERS) and key.rpartition('.')[0] in places
    }
    module.load_state_dict({key: tensors.get(key, value) for key, value in current.items()} | extras)
    logger.debug('Loaded %d tensors from %s into the %s.', len(current.keys() & tensors.keys()), source, target)


def _map_rows(
    key: str, old: Tensor, new: Tensor, old_names: Sequence[str], names: Sequence[str], per_class: int
) -> Tensor:
    def by_class(rows: Tensor, count: int) -> Tensor:
        rows = rows[: count * per_class]
        # A box regressor keeps a class's rows together; a dense classifier repeats the classes for each anchor.
        if 'reg' in key:
            return rows.unflatten(0, (count, per_class))
        return rows.unflatten(0, (per_class, count)).transpose(0, 1)

    old_labels = {normalize_name(name): label for label, name in enumerate(old_names)}
    for label, name in enumerate(map(normalize_name, names)):
        if name in old_labels:
            by_class(new, len(names))[label] = by_class(old, len(old_names))[old_labels[name]]
    background = old[len(old_names) * per_class :]
    if len(background) <= 1:
        new[len(names) * per_class :] = background
        return new
    raise InputError(f'Cannot tell which rows of {key} belong to which class. Load the backbone alone, with init_cfg.')


def _first_unknown_part(key: str, module_names: set[str]) -> str:
    parts = key.split('.')
    return next((part for depth, part in enumerate(parts, 1) if '.'.join(parts[:depth]) not in module_names), '')
