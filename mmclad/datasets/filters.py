"""Selects frames by their attributes."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import product

from mmclad.config.schema import Filter, normalize_name
from mmclad.datasets.class_graph import is_slip
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError, listing, suggestion

logger = logging.getLogger(__name__)


def matches(frame: Frame, where: Filter) -> bool:
    """Whether a frame has one of the given values for every attribute."""
    return all(
        normalize_name(frame.attributes.get(normalize_name(key))) in map(normalize_name, values)
        for key, values in where.items()
    )


def select(frames: Sequence[Frame], where: Filter, subject: str) -> list[Frame]:
    """The frames that have one of the given values for every attribute, whatever their letter case."""
    selected = list(frames)
    present = {}
    for key, values in where.items():
        present[key] = _values(frames, key, subject)
        wanted, attribute = set(map(normalize_name, values)), normalize_name(key)
        selected = [frame for frame in selected if normalize_name(frame.attributes.get(attribute)) in wanted]
    if where and not selected:
        existing = '; '.join(f'{key}: {_describe(counts)}' for key, counts in present.items())
        raise InputError(f'{subject}: the filter {where} matches no image. The values that exist are {existing}.')

    for key, values in where.items():
        known = set(map(normalize_name, present[key]))
        if absent := [value for value in values if normalize_name(value) not in known]:
            _check_spelling(absent, known - set(map(normalize_name, values)), key, subject)
            logger.warning(
                '%s: no image has %s %s. There are: %s.', subject, key, listing(absent), _describe(present[key])
            )
    return selected


def _check_spelling(absent: Sequence[object], unwanted: Collection[str], key: str, subject: str) -> None:
    """A split may well lack a value. But one that is nearly another would lose that one's images."""
    for value, other in product(map(normalize_name, absent), sorted(unwanted)):
        is_shortened = value.isalpha() and len(value) > 2 and other.isalpha() and other.startswith(value)
        if is_shortened or is_slip(value, other):
            raise InputError(f'{subject}: no image has {key} "{value}". Did you mean "{other}"? Correct or remove it.')


def _values(frames: Sequence[Frame], key: str, subject: str) -> Counter[str]:
    attribute = normalize_name(key)
    counts = Counter(str(frame.attributes[attribute]).strip() for frame in frames if attribute in frame.attributes)
    if not counts:
        known = {name for frame in frames for name in frame.attributes}
        raise InputError(f'{subject}: no image has the attribute "{key}". {suggestion(attribute, known)}')
    return counts


def _describe(counts: Counter[str]) -> str:
    return listing((f'{value} ({count})' for value, count in counts.most_common()), 20)
