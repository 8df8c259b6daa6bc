"""Writes a ``HubDetector`` as a folder that ``transformers`` reads."""

import json
from typing import Any

import safetensors.torch

from mmclad.config.experiment import Experiment
from mmclad.errors import InputError
from mmclad.models.hub.detector import HubDetector

HUB_FILES = ('config.json', 'preprocessor_config.json', 'model.safetensors')


def hub_files(detector: HubDetector, experiment: Experiment) -> dict[str, bytes]:
    """The content of each of the folder's files."""
    network, classes = detector.network, experiment.settings.scenario.classes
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
