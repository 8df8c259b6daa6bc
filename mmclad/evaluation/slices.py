"""Scores a part of the data: the objects of one size, the images with some attributes, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from mmclad.config.names import Interpolation, normalize_name
from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.frames import Frame, scene_attributes
from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.matching import ClassMatches, Matcher
from mmclad.evaluation.precision import all_thresholds, scores_of

SIZE = 'size'
# COCO's ranges. As in pycocotools, an object of exactly 32 x 32 pixels is both small and medium.
SIZES = dict(small=(0.0, 32.0**2), medium=(32.0**2, 96.0**2), large=(96.0**2, 1e5**2))
UNSET = '(none)'  # the value of the images that lack an attribute
MOST_VALUES = 1000


@dataclass(frozen=True)
class Slice:
    """What objects must have to count, as pairs of a key and a value. A key is ``size`` or an image attribute."""

    conditions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> 'Slice':
        """The slice that a text such as ``small``, ``weather:rainy`` or ``small,timeofday:night`` names."""
        conditions: dict[str, str] = {}
        for part in text.split(','):
            key, _, value = map(normalize_name, part.partition(':') if ':' in part else (SIZE, '', part))
            if not key or not value or key in conditions or (key == SIZE and value not in SIZES):
                raise InputError(
                    f'"{text}" is no slice. Give one of {listing(SIZES)}, or an image attribute as in weather:rainy, '
                    'or several keys as in small,timeofday:night.'
                )
            conditions[key] = value
        return cls(tuple(conditions.items()))

    def __str__(self) -> str:
        return ','.join(value if key == SIZE else f'{key}:{value}' for key, value in self.conditions)

    @property
    def size(self) -> str | None:
        """The size of its objects, if that is one of its conditions."""
        return dict(self.conditions).get(SIZE)

    @property
    def attributes(self) -> dict[str, str]:
        """The conditions on its images."""
        return {key: value for key, value in self.conditions if key != SIZE}

    @property
    def values(self) -> str:
        """Its name among the slices of its keys."""
        return ','.join(value for _, value in self.conditions)


class AttributeIndex:
    """Knows which frames have each value of each attribute, whatever its letter case."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self._frames = frames
        self._attributes = list(map(scene_attributes, frames))
        self.keys = sorted({key for attributes in self._attributes for key in attributes})
        self._column = cache(self._read_column)

    def values(self, key: str) -> list[str]:
        """The values of a key as they are first spelled: sizes from the smallest, and others in alphabetical order."""
        return list(SIZES) if key == SIZE else [spelling for spelling, _ in self._column(key)[0].values()]

    def images_of(self, part: Slice) -> np.ndarray:
        """Which frames have a slice's attributes."""
        is_chosen = np.ones(len(self._frames), bool)
        for key, value in part.attributes.items():
            known, codes = self._column(key)
            is_chosen &= codes == known.get(normalize_name(value), ('', -1))[1]
        return is_chosen

    def slices(self, keys: Sequence[str]) -> list[Slice]:
        """A slice for each combination of the keys' values that some image has."""
        if unknown := [key for key in keys if key != SIZE and key not in self.keys]:
            raise InputError(
                f'No scored image has the attribute "{unknown[0]}". The keys are: {listing([SIZE, *self.keys], 100)}.'
            )
        if (count := np.prod([len(self.values(key)) for key in keys], dtype=float)) > MOST_VALUES:
            raise InputError(f'--by {",".join(keys)} would make {count:.0f} slices, and the limit is {MOST_VALUES}.')
        parts = (Slice(tuple(zip(keys, values, strict=True))) for values in product(*map(self.values, keys)))
        return [part for part in parts if self.images_of(part).any()]

    def _read_column(self, key: str) -> tuple[dict[str, tuple[str, int]], np.ndarray]:
        """The spelling and the number of each normalized value, and each frame's number."""
        texts = [attributes.get(key, UNSET) for attributes in self._attributes]
        spellings = {normalize_name(text): text for text in reversed(texts)}
        ordered = sorted(spellings, key=lambda value: (value == UNSET, value))
        known = {value: (spellings[value], number) for number, value in enumerate(ordered)}
        return known, np.array([known[normalize_name(text)][1] for text in texts])


class SliceMatcher:
    """One model's matches on any slice of some frames."""

    def __init__(
        self, predicted: Predicted, index: AttributeIndex, thresholds: np.ndarray, rules: Interpolation = 'coco'
    ) -> None:
        least_iou = min(thresholds.min(), 0.5)  # the kinds of error are at 0.5, whatever the metric
        self.matcher = Matcher(predicted.frames, predicted.found, thresholds.shape[1], least_iou, rules)
        self._index = index
        self._of_areas = cache(partial(self.matcher.match, thresholds))

    def match(self, part: Slice) -> list[ClassMatches]:
        """The matches of each class. Images outside the slice keep their places, as if they were empty."""
        matches = self._of_areas(SIZES[part.size] if part.size else None)
        if not part.attributes:
            return matches
        is_chosen = self._index.images_of(part)
        return [found.of_images(is_chosen) for found in matches]


def parse_keys(texts: Sequence[str]) -> dict[str, list[str]]:
    """The keys that each word of ``--by`` names. Keys that are joined by a comma are crossed."""
    crossed = (list(dict.fromkeys(map(normalize_name, text.split(',')))) for text in texts)
    return {','.join(keys): keys for keys in crossed}


def slice_scores(
    predicted: Predicted, by: Sequence[str], classes: Sequence[str], spec: EvaluationSpec
) -> dict[str, dict[str, Any]]:
    """Every metric on each slice of each key, with its counts."""
    index = AttributeIndex(predicted.frames)
    matcher = SliceMatcher(predicted, index, all_thresholds(classes, spec), spec.interpolation)

    def scores(part: Slice) -> dict[str, Any]:
        matches = matcher.match(part)
        figures = scores_of(matches, classes, spec)
        boxes = [int(found.objects.sum()) for found in matches]
        for name, count in zip(classes, boxes, strict=True):
            figures['per_class'][name] |= dict(boxes=count, too_small=count < ENOUGH)
        images = int(index.images_of(part).sum())
        return dict(images=images, boxes=sum(boxes), too_small=sum(boxes) < ENOUGH, **figures)

    return {name: {part.values: scores(part) for part in index.slices(keys)} for name, keys in parse_keys(by).items()}
