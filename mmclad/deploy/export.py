"""Writes a run's detector as files that stock MMDetection reads, or transformers if it came from there."""

import inspect
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import mmdet.registry
import torch
from mmengine.config import Config
from torch import nn

from mmclad.config.experiment import Experiment
from mmclad.config.plain_config import PlainConfig
from mmclad.deploy.hub_export import HUB_FILES, hub_files
from mmclad.deploy.shipping import EXPORT, THRESHOLDS, Shipment
from mmclad.engine.process import mmdetection_process
from mmclad.errors import InputError, listing
from mmclad.models.building import ModelBuilder
from mmclad.models.weights.files import cpu_state
from mmclad.models.weights.pretrained import without_pretrained

THRESHOLDS_FORMAT = 1
EXPORT_FORMAT = 1
_REGISTRIES = (mmdet.registry.MODELS, mmdet.registry.TASK_UTILS, mmdet.registry.TRANSFORMS)


def export(shipment: Shipment) -> list[Path]:
    """Write the model's files, its thresholds and its description, and return their paths."""
    experiment = shipment.experiment
    is_hub = experiment.config.model.type == 'HubDetector'
    shipment.claim(HUB_FILES if is_hub else ('config.py', 'model.pth'))
    with mmdetection_process(experiment.config, torch.device('cpu')):
        detector = ModelBuilder.of(experiment).trained(shipment.folder.model)
        contents = (hub_files if is_hub else _stock_files)(detector, experiment)
    thresholds = dict(format=THRESHOLDS_FORMAT, **shipment.thresholds)
    description = dict(format=EXPORT_FORMAT, **shipment.description)
    return shipment.write({**contents, THRESHOLDS: thresholds, EXPORT: description})


def _stock_files(detector: nn.Module, experiment: Experiment) -> dict[str, bytes]:
    config, checkpoint = _plain_config(experiment), BytesIO()
    meta = dict(dataset_meta=dict(classes=experiment.settings.scenario.classes))
    torch.save(dict(state_dict=cpu_state(detector), meta=meta), checkpoint)
    return {'config.py': config.pretty_text.encode(), 'model.pth': checkpoint.getvalue()}


def _plain_config(experiment: Experiment) -> Config:
    model, loader = without_pretrained(experiment.section('model')), experiment.as_config().test_dataloader
    modules = dict(_modules_of([model, loader.dataset.pipeline]))
    if ours := [name for name, module in modules.items() if module.partition('.')[0] == 'mmclad']:
        raise InputError(
            f'The model needs {listing(ours)}, which stock MMDetection lacks. Its config.py and model.pth work there '
            'after `import mmclad`, and --format onnx needs neither.'
        )
    # Of the user's own modules, only those that the model is made of.
    packages = {module.partition('.')[0] for module in modules.values()}
    imports = [name for name in experiment.config.custom_imports.imports if name.partition('.')[0] in packages]
    loader.dataset.update(ann_file='annotations.json', data_prefix=dict(img=''), test_mode=True)
    loader.sampler = dict(type='DefaultSampler', shuffle=False)
    return PlainConfig(
        dict(
            default_scope=experiment.config.default_scope,
            model=model,
            test_cfg=dict(type='TestLoop'),
            test_dataloader=loader,
            test_evaluator=dict(type='CocoMetric', metric='bbox', ann_file='annotations.json'),
            visualizer=dict(type='DetLocalVisualizer', name='visualizer'),
            **(dict(custom_imports=dict(imports=imports)) if imports else {}),
        )
    )


def _modules_of(node: Any) -> Iterator[tuple[str, str]]:
    """Each registered type in a config, with the Python module that defines it."""
    if isinstance(node, dict):
        if isinstance(name := node.get('type'), str):
            found = (registry.get(name) for registry in _REGISTRIES)
            yield from ((name, kind.__module__) for kind in found if inspect.isclass(kind))
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from _modules_of(child)
