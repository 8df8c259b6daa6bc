"""Builds a config's model, with its first weights or those of a run, and grows its heads for new classes."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmclad.config.experiment import Experiment, set_num_classes
from mmclad.errors import InputError, as_input_error
from mmclad.models.pretrained import load_checked, load_detector, load_part, take_pretrained_parts, without_pretrained
from mmclad.models.weights import Weights, fetch_weights, read_weights
from mmclad.seeding import derive_seed, reseed

_NEW_CLASS_PRIOR = 0.01


@dataclass(frozen=True)
class ModelBuilder:
    """Makes one model config into a model for these classes, with weights from any of the places they come from."""

    config: dict[str, Any]
    classes: list[str]
    seed: int = 0
    load_from: str | None = None
    load_from_classes: list[str] | None = None  # names for the rows of `load_from`, in place of those that it has

    @classmethod
    def of(cls, experiment: Experiment) -> 'ModelBuilder':
        """The builder of an experiment's model."""
        settings = experiment.settings
        model = experiment.section('model')
        classes = settings.scenario.classes
        return cls(model, classes, settings.seed, settings.load_from, settings.load_from_classes)

    def with_classes(self, count: int) -> 'ModelBuilder':
        """The builder of the model while it knows only the first classes."""
        return replace(self, classes=self.classes[:count])

    def weight_sources(self) -> list[str]:
        """The sources that ``initial`` loads: ``load_from`` if it is set, and otherwise those of the model's parts."""
        if self.load_from:
            return [self.load_from]
        with as_input_error('model'):
            return [part.source for part in take_pretrained_parts(copy.deepcopy(self.config))]

    def architecture(self, extra_classes: int = 0) -> BaseModule:
        """The model without any weights loaded. Nothing is downloaded."""
        with as_input_error('Cannot build the model'):
            config = without_pretrained(self.config)
            set_num_classes(config, len(self.classes) + extra_classes)
            return MODELS.build(config)

    def initial(self) -> BaseModule:
        """The model as a fresh run starts it: pretrained where the config says so, and random elsewhere."""
        reseed(derive_seed(self.seed, 'initial weights'))
        model = self.architecture()
        model.init_weights()
        if self.load_from:
            self._load_detector(model, fetch_weights(self.load_from))
        else:
            for part in take_pretrained_parts(copy.deepcopy(self.config)):
                load_part(model, part, fetch_weights(part.source))
        return model

    def restored(self, state_dict: Mapping[str, Tensor]) -> BaseModule:
        """The model with exactly these weights."""
        model = self.architecture()
        model.load_state_dict(state_dict)
        return model

    def trained(self, model_file: Path) -> BaseModule:
        """The model of a run's ``model.pth``."""
        weights = read_weights(model_file)
        if weights.classes != self.classes:
            raise InputError(f'{model_file} detects {weights.classes}, but scenario.classes is {self.classes}.')
        with as_input_error(f'{model_file} does not fit the model in the config'):
            return self.restored(weights.tensors)

    def imported(self, checkpoint: Path) -> BaseModule:
        """The model of someone's checkpoint. Its rows stay in place, since its class names may be out of order."""
        model = self.architecture()
        target = f'model with {len(self.classes)} classes'
        load_checked(model, read_weights(checkpoint).tensors, str(checkpoint), target)
        return model

    def _load_detector(self, model: BaseModule, weights: Weights) -> None:
        now = model.state_dict()
        wider = self.architecture(extra_classes=1).state_dict()
        rows = {key: len(wider[key]) - len(now[key]) for key in now if now[key].shape[:1] != wider[key].shape[:1]}
        if hasattr(model, 'adopt_weights'):
            weights = model.adopt_weights(weights, self.load_from_classes)
        load_detector(model, replace(weights, classes=self.load_from_classes or weights.classes), self.classes, rows)


def grown_model(builder: ModelBuilder, detector: nn.Module, known: int) -> BaseModule:
    """Copy a detector that has the first ``known`` classes, and add rows for the rest."""
    classes = builder.classes
    reseed(derive_seed(builder.seed, 'new classes', known))
    model = builder.architecture()
    model.init_weights()
    old = detector.state_dict()
    new = model.state_dict()
    added = len(classes) - known
    rows = {
        key: (len(new[key]) - len(old[key])) // added
        for key in new.keys() & old.keys()
        if new[key].shape != old[key].shape
    }
    load_detector(model, Weights('The model', new | old, classes[:known]), classes, rows)  # a new branch starts afresh
    for key in (key for key in rows if len(new[key]) == len(classes) + 1):
        # Under a softmax, a random row would lower every old class's score. A weak copy of the background's does not.
        new[key][known:-1] = new[key][-1] + (math.log(_NEW_CLASS_PRIOR) if key.endswith('bias') else 0)
    return model
