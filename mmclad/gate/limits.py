"""The gate's limits: the defaults, those that flags set, and the refusal of one that no check image could measure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.schema import normalize_name
from mmclad.datasets.formats.text_files import UniqueKeyLoader, read_yaml
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import box_counts
from mmclad.errors import InputError, listing, suggestion
from mmclad.evaluation.slices import SIZES, AttributeIndex, Slice

AP = 'AP'
TIGHT_AP = 'AP75'  # boxes that are twice too wide can still pass at an IoU of a half
PRECISION = 'precision'
RECALL = 'recall'
F1 = 'F1'  # of each model at its own thresholds, as it would ship
KEPT = 'kept boxes'  # the percentage of an earlier model's confident boxes that are still found
DEFAULT_MAX_DROP = 2.0
# By default, how many points a measure may fall: over all classes, and for one class.
_DEFAULTS = {AP: (DEFAULT_MAX_DROP, 10.0), TIGHT_AP: (15.0, 30.0), F1: (10.0, 15.0), KEPT: (25.0, 50.0)}
FLAGS = {AP: '--max-drop', PRECISION: '--max-precision-drop', RECALL: '--max-recall-drop'}

# For each measure, the points that it may fall by target: '' for the mean, or as in 'person' and 'person@small'.
Drops = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Limit:
    """How many points a measure may fall, for one class or for their mean, on a slice or on all objects."""

    measure: str
    name: str | None
    slice: str | None
    points: float

    @property
    def part(self) -> Slice:
        """Its slice, which has no conditions if all objects count."""
        return Slice.parse(self.slice) if self.slice else Slice()

    @property
    def target(self) -> str:
        """What it guards, as the flags write that."""
        return target_text(self.name, self.slice)


@dataclass(frozen=True)
class Limits:
    """How many points the AP of a domain, and of each guarded class, may fall. ``guards`` are all other set limits."""

    domain: float = DEFAULT_MAX_DROP
    classes: dict[str, float] = field(default_factory=dict)
    guards: list[Limit] = field(default_factory=list)
    is_domain_set: bool = False
    min_gain: dict[str, float] = field(default_factory=dict)  # the points by which a domain's AP must rise

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> 'Limits':
        """The limits that ``asdict`` gave."""
        guards = [Limit(**guard) for guard in stored['guards']]
        return cls(stored['domain'], dict(stored['classes']), guards, stored['is_domain_set'], dict(stored['min_gain']))

    def of(self, measure: str, name: str | None, part: str | None) -> float | None:
        """The limit that a flag set on a measure of a class or the mean, on a slice or on all objects."""
        if measure == AP and not part:
            if name:
                return self.classes.get(name)
            return self.domain if self.is_domain_set else None
        by_subject = {(guard.measure, guard.name, guard.slice): guard.points for guard in self.guards}
        return by_subject.get((measure, name, part))

    def default(self, measure: str, name: str | None) -> float | None:
        """The limit where no flag set one. Whoever lets a domain fall far lets its parts fall as far."""
        if measure not in _DEFAULTS:
            return None
        if measure == AP and not name:
            return self.domain
        return max(_DEFAULTS[measure][name is not None], self.domain, self.classes.get(name or '', 0))

    def as_flags(self) -> str:
        """The flags that set these limits."""
        whole = [Limit(AP, None, None, self.domain)] if self.is_domain_set else []
        whole += [Limit(AP, name, None, points) for name, points in self.classes.items()]
        words: dict[str, list[str]] = {}
        for guard in (*whole, *self.guards):
            words.setdefault(FLAGS[guard.measure], []).append(f'{guard.target}={guard.points:g}'.removeprefix('='))
        for domain, points in self.min_gain.items():
            words.setdefault('--min-gain', []).append(f'{domain}={points:g}')
        return ' '.join(' '.join([flag, *values]) for flag, values in words.items())


def target_text(name: str | None, part: str | None) -> str:
    """A class and a slice, as the flags write them."""
    return (name or '') + (f'@{part}' if part else '')


def set_limits(drops: Drops, classes: Sequence[str], inherited: Limits | None = None) -> Limits:
    """The ``inherited`` limits, with those that the user has set in their place."""
    inherited = inherited or Limits()
    domain = inherited.of(AP, None, None)
    guarded = dict(inherited.classes)
    guards = {(guard.measure, guard.name, guard.slice): guard for guard in inherited.guards}
    for measure, by_target in drops.items():
        for guard in (_limit_of(measure, target, points, classes) for target, points in by_target.items()):
            if guard.slice or measure != AP:
                guards[measure, guard.name, guard.slice] = guard
            elif guard.name:
                guarded[guard.name] = guard.points
            else:
                domain = guard.points
    points = DEFAULT_MAX_DROP if domain is None else domain
    return Limits(points, guarded, list(guards.values()), domain is not None, inherited.min_gain)


def with_min_gain(limits: Limits, gains: Mapping[str, float], domains: Sequence[str], usual: str | None) -> Limits:
    """The limits with gains that some of these labelled ``domains`` must make. One with no name is the ``usual``'s."""
    by_name = {normalize_name(name): name for name in domains}
    demanded = dict(limits.min_gain)
    for name, points in gains.items():
        if not isinstance(points, Real) or not math.isfinite(points):
            raise InputError(f'--min-gain takes a number of points, and got {points!r}.')
        if not (domain := by_name.get(normalize_name(name or usual or ''))):
            raise InputError(
                f'--min-gain takes NAME=POINTS for a domain with labels, and got "{name or usual or ""}". Those are: '
                f'{listing(domains)}. Give others with --data NAME=PATH.'
            )
        demanded[domain] = float(points)
    return replace(limits, min_gain=demanded)


def read_limits(path: Path) -> tuple[Drops, dict[str, float], str | None]:
    """The drops, the gains and the rule for thresholds in a YAML or JSON file, whose keys are the flags' names."""
    if not isinstance(content := read_yaml(path, UniqueKeyLoader), dict):
        raise InputError(f'{path} must have keys with values, as in "max-drop: 1".')
    values = {f'--{key.strip("- ").lower().replace("_", "-")}': value for key, value in content.items()}
    if len(values) < len(content):
        raise InputError(f'{path} gives a limit twice, in two spellings. Join them.')
    known = [*FLAGS.values(), '--min-gain', '--thresholds']
    for flag in values.keys() - known:
        raise InputError(
            f'{path} has "{flag[2:]}", which is no limit. {suggestion(flag[2:], [key[2:] for key in known])}'
        )

    def points(flag: str) -> dict[str, float]:
        value = values.get(flag, [])
        if isinstance(value, dict):
            value = [f'{target}={number}' for target, number in value.items()]
        return points_by_target(list(map(str, value)) if isinstance(value, list) else [value], f'In {path}, {flag[2:]}')

    drops = {measure: points(flag) for measure, flag in FLAGS.items()}
    return drops, points('--min-gain'), str(values.get('--thresholds', '')) or None


def points_by_target(words: Sequence[str], flag: str) -> dict[str, float]:
    """The points of each target, from words such as ``1.5``, ``person=0.5`` and ``person@small=1``."""
    by_target = {}
    for word in words:
        target, _, number = word.rpartition('=')
        if not number.strip().replace('.', '', 1).isdecimal():
            form = 'POINTS or CLASS=POINTS or CLASS@SLICE=POINTS, as in 1.5, person=0.5 or person@small=1'
            raise InputError(f'{flag} takes {"NAME=POINTS" if flag.endswith("gain") else form}, and got "{word}".')
        by_target[target.strip()] = float(number)
    return by_target


def check_measurable(
    limits: Limits, old_footage: Mapping[str, Sequence[Frame]], old_classes: Sequence[str], data_flag: str
) -> None:
    """Refuse unless each labelled old domain has a box, and some old domain has a box of each guarded class and slice.

    The new footage does not count, since it cannot show what the model has lost. Nor can a new class lose anything.
    ``data_flag`` is the command's flag for further labels.
    """
    for domain, frames in old_footage.items():
        if not box_counts(frames, len(old_classes)).any():
            raise InputError(
                f'No check image of "{domain}" has a box, so the gate cannot tell what is lost there. Supply labelled '
                f'images that the model never trained on, with {data_flag} {domain}=PATH.'
            )
    frames = [frame for frames in old_footage.values() for frame in frames]
    index = AttributeIndex(frames)
    guards = [Limit(AP, name, None, points) for name, points in limits.classes.items()]
    for measure, flag in FLAGS.items():
        missing = [
            guard
            for guard in (*guards, *limits.guards)
            if guard.measure == measure and not _is_measurable(guard, frames, index, old_classes)
        ]
        if missing:
            names = listing((guard.target for guard in missing), 100)
            raise InputError(
                f'{flag} guards {names}, which cannot be measured: no check image of {listing(old_footage)} has such '
                f'a box. {"".join(dict.fromkeys(_causes(missing, frames, index)))}Supply labelled images that have '
                f'{names} and that the model never trained on, with {data_flag} {next(iter(old_footage))}=PATH, or '
                'leave that limit out.'
            )


def _limit_of(measure: str, target: str, points: float, classes: Sequence[str]) -> Limit:
    flag = FLAGS[measure]
    by_name = {normalize_name(name): name for name in classes}
    if not isinstance(points, Real) or not 0 <= points < math.inf:
        raise InputError(f'{flag} takes a number of points from 0, and got {points!r}.')
    is_whole = '@' not in target or normalize_name(target) in by_name
    name, _, part = (target, '', None) if is_whole else target.partition('@')
    if name.strip() and normalize_name(name) not in by_name:
        raise InputError(f'{flag} has "{name}", which the model lacks. {suggestion(name, classes)}')
    return Limit(
        measure, by_name.get(normalize_name(name)), None if part is None else str(Slice.parse(part)), float(points)
    )


def _is_measurable(guard: Limit, frames: Sequence[Frame], index: AttributeIndex, old_classes: Sequence[str]) -> bool:
    if guard.name and guard.name not in old_classes:
        return True
    part = guard.part
    least, most = SIZES[part.size] if part.size else (-np.inf, np.inf)
    labels = [label for label, name in enumerate(old_classes) if guard.name in (None, name)]
    return any(
        (np.isin(frame.labels, labels) & ~frame.crowd & (frame.areas >= least) & (frame.areas <= most)).any()
        for frame, is_chosen in zip(frames, index.images_of(part), strict=True)
        if is_chosen
    )


def _causes(missing: Sequence[Limit], frames: Sequence[Frame], index: AttributeIndex) -> Iterator[str]:
    """What the check images have in place of the attributes that the guards name."""
    for key in (key for guard in missing for key in guard.part.attributes):
        if key in index.keys:
            yield f'Their values of {key} are: {listing(index.values(key), 30)}. '
        else:
            yield f'Their attributes are: {listing(index.keys, 30)}. '
