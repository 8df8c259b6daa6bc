"""Gives a detector's heads rows for new classes."""

import math

from mmengine.model import BaseModule
from torch import nn

from mmclad.models.building import ModelBuilder
from mmclad.models.weights.files import Weights
from mmclad.models.weights.pretrained import load_detector
from mmclad.seeding import derive_seed, reseed

_NEW_CLASS_PRIOR = 0.01


def grown_model(builder: ModelBuilder, detector: nn.Module, known: int) -> BaseModule:
    """Copy a detector that has the first ``known`` classes, and add rows for the rest."""
    classes = builder.classes
    reseed(derive_seed(builder.seed, 'new classes', known))
    model = builder.architecture()
    model.init_weights()
    old, new, added = detector.state_dict(), model.state_dict(), len(classes) - known
    rows = {
        key: (len(new[key]) - len(old[key])) // added
        for key in new.keys() & old.keys()
        if new[key].shape != old[key].shape
    }
    load_detector(model, Weights('The model', old, classes[:known]), classes, rows)
    for key in (key for key in rows if len(new[key]) == len(classes) + 1):
        # Under a softmax, a random row would lower every old class's score. A weak copy of the background's does not.
        new[key][known:-1] = new[key][-1] + (math.log(_NEW_CLASS_PRIOR) if key.endswith('bias') else 0)
    return model
