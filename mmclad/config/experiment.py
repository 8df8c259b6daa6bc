"""Loads a config, fills in what it leaves out, and tells two of them apart."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config, ConfigDict
from pydantic import ValidationError

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.options import KNOWN_KEYS, apply_options, entries, meant_key, misspelled_keys
from mmclad.config.schema import DetectionSections, Settings, StreamSections, as_list
from mmclad.errors import InputError, as_input_error, suggestion
from mmclad.files import portable_path

logger = logging.getLogger(__name__)
_COMPONENTS = 'mmclad.components'
_DEFAULTS: dict[str, Any] = dict(
    default_scope='mmdet',
    custom_imports=dict(imports=[]),
    custom_hooks=[],
    methods=[],
    default_hooks=dict(logger=dict(type='LoggerHook', interval=50)),
    env_cfg=dict(cudnn_benchmark=False, mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0)),
    optim_wrapper=dict(type='OptimWrapper', accumulative_counts=1),
    param_scheduler=[],
    visualizer=dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')]),
)
_STREAM_DEFAULTS: dict[str, Any] = dict(augmentations=[], train_cfg=dict(max_epochs=1))
# What stock MMDetection configs set, and the engine decides here.
_LOADER_KEYS = ('dataset', 'sampler', 'batch_sampler', 'persistent_workers', 'drop_last', 'pin_memory')
_LOOP_KEYS = ('type', 'val_begin', 'val_interval', 'dynamic_intervals')
_REPLACED_KEYS = dict(train_cfg=_LOOP_KEYS, train_dataloader=_LOADER_KEYS, test_dataloader=_LOADER_KEYS)
_IGNORING_ASSIGNERS = ('ApproxMaxIoUAssigner', 'ATSSAssigner', 'MaxIoUAssigner')
_SIZING_KEYS = {'scale', 'scales', 'scale_factor', 'img_scale', 'size', 'crop_size', 'transforms'}
# A run may be resumed with other values for these, since they do not change what it learns.
_FREE_ON_RESUME = (
    'work_dir',
    'first_task_from',
    'parent',
    'stream.cache_dir',
    'scenario.data_root',
    'scenario.reviewed',
    'scenario.keep_empty',
    'gate',
    'checkpoint',
    'tuning.gpu',  # it draws other numbers, but no run on a GPU is exact
    'train_dataloader.num_workers',
    'test_dataloader.num_workers',
    'default_hooks.logger',
    'env_cfg',
    'visualizer',
    'vis_backends',
)


class PlainConfig(Config):
    """MMEngine does not escape keys when it writes a config, so one with a quote in it would become code."""

    @property
    def pretty_text(self) -> str:
        """A literal for each top-level key."""
        return ''.join(
            f'{key} = {pformat(value, width=120, sort_dicts=False)}\n' for key, value in self.to_dict().items()
        )


@dataclass(frozen=True)
class Experiment:
    """A resolved config. ``settings`` is the typed view of the keys that mmclad reads itself."""

    config: ConfigDict
    settings: Settings

    def section(self, key: str) -> Any:
        """A copy of a key's value, since MMEngine and MMDetection change the configs that they are given."""
        return copy.deepcopy(self.config.get(key))

    @property
    def uses_amp(self) -> bool:
        """Whether it trains in mixed precision, by the flag or by its optimizer wrapper."""
        return self.settings.amp or self.config.optim_wrapper.type == 'AmpOptimWrapper'

    def as_config(self) -> Config:
        """The config as it is saved, with the dataset that MMDetection's inferencers look for."""
        config = PlainConfig(copy.deepcopy(self.config))
        if self.settings.stream:
            return config
        config.test_dataloader.dataset = dict(
            type='CocoDataset',
            metainfo=dict(classes=list(self.settings.scenario.classes)),
            pipeline=self.section('test_pipeline'),
        )
        return config

    def differences(self, other: 'Experiment', ignored: Sequence[str] = ()) -> list[str]:
        """A line of the form ``key: ours -> theirs`` for each key that differs and changes the result."""
        ours = self.decisive_keys(ignored)
        theirs = other.decisive_keys(ignored)
        return [
            f'{key}: {ours.get(key, "(not set)")!r} -> {theirs.get(key, "(not set)")!r}'
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]

    def decisive_keys(self, ignored: Sequence[str] = ()) -> dict[str, Any]:
        """The dotted keys that change the result, with their values."""
        unread = [key for key in self.config if meant_key(key, KNOWN_KEYS)]  # taking out a slip changes nothing
        free = tuple(f'{key}.' for key in (*_FREE_ON_RESUME, *unread, *ignored))
        return {key: value for key, value in _flatten(self.config) if not f'{key}.'.startswith(free)}


def find_config(name: str | Path) -> Path:
    """A config file by its path, or a packaged one by a name such as ``bdd_mini/finetune``."""
    path = portable_path(str(name))
    short = path.as_posix().removeprefix('configs/').removesuffix('.py')
    packaged = {
        file.relative_to(PACKAGED_CONFIGS).with_suffix('').as_posix(): file
        for file in PACKAGED_CONFIGS.glob('[!_]*/*.py')
    }
    if path.is_file():
        return path
    if short in packaged:
        return packaged[short]
    raise InputError(f'"{name}" is neither a config file nor a packaged config. {suggestion(short, packaged)}')


def load_experiment(name: str | Path, options: Mapping[str, Any] | None = None) -> Experiment:
    """The experiment of a config that the user named. Its Python code runs."""
    path = find_config(name)
    config, source = _run_config_file(path)
    _refuse_misspellings(config, source, str(path))
    return experiment_of(config, path, options)


def read_config(path: Path) -> ConfigDict:
    """Run a config file and its bases, without importing its ``custom_imports``."""
    return _run_config_file(path)[0]


def experiment_of(config: ConfigDict, path: Path, options: Mapping[str, Any] | None = None) -> Experiment:
    """Completes ``config`` in place. ``path`` is where it came from."""
    defaults = dict(_DEFAULTS, work_dir=f'work_dirs/{path.resolve().parent.name}_{path.stem}')
    if config.get('stream') is not None:
        defaults |= _STREAM_DEFAULTS
        for unused in ('train_pipeline', 'test_pipeline'):  # a detection scenario brings them
            config.pop(unused, None)
    _fill_in(config, defaults)
    _take_over_stock_keys(config)
    apply_options(config, options or {})
    for dotted, value in (options or {}).items():  # a value may be a whole section, with keys of its own
        _refuse_misspellings(
            reduce(lambda inner, key: {key: inner}, dotted.split('.')[::-1], value), '', '--cfg-options'
        )
    _fill_in(config, defaults)  # an option may have replaced a whole section
    _average_in_place_of_ema(config)
    settings = _validate(config, path)
    settings.scenario.data_root = str(portable_path(settings.scenario.data_root).absolute())
    config.update(ConfigDict(settings.model_dump(exclude_none=True)))
    imports = as_list(config.custom_imports.imports)
    config.custom_imports.imports = list(dict.fromkeys([_COMPONENTS, *imports]))
    config.checkpoint = settings.checkpoint.model_dump()  # here None means "never", and is not the default
    set_num_classes(config.model, len(settings.scenario.classes))
    _heed_ignored_boxes(config.model)
    return Experiment(config, settings)


def set_num_classes(node: Any, count: int) -> None:
    """Size every head of a model config, apart from the RPN, which has no classes."""
    if isinstance(node, dict):
        if 'num_classes' in node:
            node['num_classes'] = count
        node = [child for key, child in node.items() if key not in ('rpn_head', 'backbone')]
    for child in node if isinstance(node, list | tuple) else ():
        set_num_classes(child, count)


def set_input_size(config: ConfigDict, size: tuple[int, int]) -> None:
    """Train and test at this width and height."""
    for key in ('train_pipeline', 'test_pipeline'):
        sizing = [step for step in config.get(key) or () if _SIZING_KEYS & step.keys()]
        if len(sizing) != 1 or 'scale' not in sizing[0]:
            raise InputError(f'--size needs a {key} in which one step, with a scale, sets the size. Edit the config.')
        sizing[0].scale = size


def _run_config_file(path: Path) -> tuple[ConfigDict, str]:
    with as_input_error(f'Cannot load the config {path}'):
        loaded = Config.fromfile(path, import_custom_modules=False, lazy_import=False)
    return ConfigDict(loaded.to_dict()), loaded.text


def _refuse_misspellings(config: Mapping[str, Any], source: str, origin: str) -> None:
    for keys, meant in misspelled_keys(config, source):
        raise InputError(f'{origin}: nothing reads "{".".join(map(str, keys))}". Did you mean "{meant}"?')


def _fill_in(config: dict[str, Any], defaults: dict[str, Any]) -> None:
    for key, default in defaults.items():
        if config.get(key) is None:
            config[key] = ConfigDict(value=copy.deepcopy(default)).value
        elif isinstance(default, dict) and isinstance(config[key], dict):
            _fill_in(config[key], default)


def _take_over_stock_keys(config: ConfigDict) -> None:
    """Give the keys of a stock config the form that they have here, and drop those that the engine decides."""
    if isinstance(config.get('checkpoint'), str):  # the zoo's name for the address of a backbone's weights
        del config['checkpoint']
    if dataset := (config.get('train_dataloader') or {}).get('dataset'):
        logger.info('train_dataloader.dataset is not used: the images come from scenario, through train_pipeline.')
    _complete_pipeline(config, dataset or {})
    if (config.get('auto_scale_lr') or {}).get('enable'):
        raise InputError('auto_scale_lr is not supported. The batch size is global: set the learning rate to suit it.')
    if (seed := (config.get('randomness') or {}).get('seed')) is not None:
        config.setdefault('seed', seed)
    for section, keys in _REPLACED_KEYS.items():
        for key in (*keys, '_scope_') if isinstance(config.get(section), dict) else ():
            config[section].pop(key, None)


def _complete_pipeline(config: ConfigDict, dataset: Mapping[str, Any]) -> None:
    """With ``MultiImageMixDataset``, the steps that load an image are those of the dataset within it."""
    steps = config.get('train_pipeline') or dataset.get('pipeline') or []
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        return  # the schema will refuse it
    while inner := dataset.get('dataset'):
        dataset = inner
        if not any(str(step.get('type')).endswith('LoadImageFromFile') for step in steps):
            steps = [*dataset.get('pipeline', ()), *steps]
    if steps and steps[0].get('type') == 'Mosaic':  # a packaged schedule has replaced the loader, with that dataset
        steps = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), *steps]
    if steps:
        config.train_pipeline = steps


def _average_in_place_of_ema(config: ConfigDict) -> None:
    """``EMAHook`` acts when MMEngine scores and saves, which it never does here."""
    hooks = config.custom_hooks
    methods = config.methods
    if config.get('stream') is not None or not (isinstance(hooks, list) and isinstance(methods, list)):
        return
    if averaging := [hook for hook in hooks if isinstance(hook, dict) and hook.get('type') == 'EMAHook']:
        logger.info('The method WeightAveraging takes the place of EMAHook.')
        config.custom_hooks = [hook for hook in hooks if hook not in averaging]
        if not any(isinstance(method, dict) and method.get('type') == 'WeightAveraging' for method in methods):
            config.methods = [ConfigDict(type='WeightAveraging'), *methods]


def _validate(config: ConfigDict, path: Path) -> Settings:
    try:
        (DetectionSections if config.get('stream') is None else StreamSections).model_validate(config.to_dict())
        return Settings.model_validate(config.to_dict())
    except ValidationError as error:
        first = error.errors()[0]
        key = '.'.join(map(str, first['loc']))
        message = first['msg'].removeprefix('Value error, ')
        found = '' if isinstance(first['input'], dict) else f', and is {first["input"]!r}'
        raise InputError(': '.join(filter(None, (str(path), key, message + found)))) from error


def _heed_ignored_boxes(model: ConfigDict) -> None:
    """MMDetection's configs leave this off, and then teach a crowd as background."""
    for _, node in entries(model):
        if isinstance(node, dict):
            default = -1 if node.get('type') in _IGNORING_ASSIGNERS else None
            if node.get('ignore_iof_thr', default) == -1:
                node['ignore_iof_thr'] = 0.5


def _flatten(node: Any, prefix: str = '') -> Iterator[tuple[str, Any]]:
    if isinstance(node, list | tuple) and any(isinstance(item, dict | list | tuple) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flatten(child, f'{prefix}{key}.')
    else:
        yield prefix[:-1], list(node) if isinstance(node, tuple) else node
