"""The names of splits and metrics, and how users' names are compared. ``score`` needs these, and no pydantic."""

import unicodedata
from functools import lru_cache
from typing import Literal, get_args

SplitName = Literal['train', 'val', 'test']
SPLITS: tuple[SplitName, ...] = get_args(SplitName)
MetricName = Literal['mAP50', 'mAP', 'challenge']
METRIC_NAMES: tuple[MetricName, ...] = get_args(MetricName)
# How AP is worked out. `voc07` also matches boxes as Pascal VOC does, and the others as COCO does.
Interpolation = Literal['coco', 'voc', 'voc07']
INTERPOLATIONS: tuple[Interpolation, ...] = get_args(Interpolation)
# The CLAD challenge's rule for vehicles; `bus` is BDD100K's name for SODA10M's `Tram`.
CHALLENGE_IOU = {'car': 0.7, 'truck': 0.7, 'tram': 0.7, 'bus': 0.7}
# NUL, the soft hyphen, zero-width spaces and joiners, direction marks and the byte order mark.
_INVISIBLE = dict.fromkeys((0, 0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF))


def tidy_name(name: object) -> str:
    """A name without invisible characters, and with one plain space between its words."""
    return ' '.join(str(name).translate(_INVISIBLE).split())


def normalize_name(name: object) -> str:
    """The form in which names and attribute values are compared."""
    return _normalized(str(name))


@lru_cache(maxsize=4096)  # a file repeats a few names millions of times
def _normalized(name: str) -> str:
    return tidy_name(unicodedata.normalize('NFKC', name)).casefold()
