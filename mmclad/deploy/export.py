"""Writes a run's detector as files that stock MMDetection reads, or transformers if it came from there."""

import inspect
import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import mmdet.registry
import safetensors.torch
import torch
from mmengine.config import Config
from torch import nn

from mmclad.config.experiment import Experiment, PlainConfig
from mmclad.deploy.shipping import EXPORT, THRESHOLDS, Shipment
from mmclad.engine.process import mmdetection_process
from mmclad.errors import InputError, listing
from mmclad.models.building import ModelBuilder
from mmclad.models.hub.detector import HubDetector
from mmclad.models.pretrained import without_pretrained
from mmclad.models.weights import cpu_state

HUB_FILES = ('config.json', 'preprocessor_config.json', 'model.safetensors')
THRESHOLDS_FORMAT = 1
EXPORT_FORMAT = 1
_REGISTRIES = (mmdet.registry.MODELS, mmdet.registry.TASK_UTILS, mmdet.registry.TRANSFORMS)


def hub_files(detector: HubDetector, experiment: Experiment) -> dict[str, bytes]:
    """The content of each of the folder's files."""
    network = detector.network
    classes = experiment.settings.scenario.classes
    network.config.id2label = dict(enumerate(classes))
    network.config.label2id = {name: label for label, name in enumerate(classes)}
    network.config.architectures = [type(network).__name__]
    # Copies, since safetensors refuses the tensors that D-FINE has under two names.
    tensors = {key: tensor.clone().contiguous() for key, tensor in network.state_dict().items()}
    contents = (
        network.config.to_json_string().encode(),
        json.dumps(_processor(detector, experiment), indent=2).encode(),
        safetensors.torch.save(tensors, metadata=dict(format='pt')),
    )
    return dict(zip(HUB_FILES, contents, strict=True))


def _processor(detector: HubDetector, experiment: Experiment) -> dict[str, Any]:
    """The test pipeline and the normalisation, as the settings of an image processor."""
    config = experiment.config
    steps = [step for step in config.test_pipeline if not step.type.startswith(('Load', 'Pack'))]
    preprocessor = config.model.get('data_preprocessor') or {}
    is_one_resize = [step.type for step in steps] in (['Resize'], ['YolosResize'])
    if not is_one_resize or not steps[0].get('scale') or not preprocessor.get('bgr_to_rgb'):
        raise InputError(
            "An image processor of transformers cannot do what this run's test_pipeline does. It takes RGB images and "
            'one Resize with a scale.'
        )
    width, height = scale = steps[0].scale
    edges = dict(longest_edge=max(scale), shortest_edge=min(scale))
    return dict(
        image_processor_type=detector.family.processor,
        size=edges if steps[0].get('keep_ratio') else dict(width=width, height=height),
        do_normalize=True,
        image_mean=[round(value / 255, 8) for value in preprocessor.get('mean', [0] * 3)],
        image_std=[round(value / 255, 8) for value in preprocessor.get('std', [1] * 3)],
    )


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
    config = _plain_config(experiment)
    checkpoint = BytesIO()
    meta = dict(dataset_meta=dict(classes=experiment.settings.scenario.classes))
    torch.save(dict(state_dict=cpu_state(detector), meta=meta), checkpoint)
    return {'config.py': config.pretty_text.encode(), 'model.pth': checkpoint.getvalue()}


def _plain_config(experiment: Experiment) -> Config:
    model = without_pretrained(experiment.section('model'))
    loader = experiment.as_config().test_dataloader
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
