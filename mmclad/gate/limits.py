"""Reads the gate's limits from their flags, and refuses one that no check image could measure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmclad.config.schema import normalize_name
from mmclad.datasets.attributes import lost_attributes
from mmclad.datasets.coverage import box_counts
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError, listing, suggestion
from mmclad.evaluation.slices import NOT_STORED_NOTE, SIZES, AttributeIndex, Slice

AP, PRECISION, RECALL = 'AP', 'precision', 'recall'
DEFAULT_MAX_DROP = 2.0
FLAGS = {AP: '--max-drop', PRECISION: '--max-precision-drop', RECALL: '--max-recall-drop'}


@dataclass(frozen=True)
class Guard:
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
    """How many points the AP of an old domain, and of each guarded class, may fall. ``guards`` are all other limits."""

    domain: float
    classes: dict[str, float]
    guards: list[Guard] = field(default_factory=list)

    def of(self, measure: str, name: str | None, part: str | None) -> float | None:
        """The limit on a measure of a class or the mean, on a slice or on all objects, if there is one."""
        if measure == AP and not part:
            return self.classes.get(name) if name else self.domain
        by_subject = {(guard.measure, guard.name, guard.slice): guard.points for guard in self.guards}
        return by_subject.get((measure, name, part))


def target_text(name: str | None, part: str | None) -> str:
    """A class and a slice, as the flags write them."""
    return (name or '') + (f'@{part}' if part else '')


def parse_limits(
    texts: Sequence[str], classes: Sequence[str], precision: Sequence[str] = (), recall: Sequence[str] = ()
) -> Limits:
    """The limits that texts such as ``1.5``, ``person=0.5`` and ``person@small=1`` set on each measure."""
    domain, guarded, guards = DEFAULT_MAX_DROP, {}, {}
    for measure, of_measure in {AP: texts, PRECISION: precision, RECALL: recall}.items():
        for guard in (_parse_guard(text, measure, classes) for text in of_measure):
            if guard.slice or measure != AP:
                guards[measure, guard.name, guard.slice] = guard
            elif guard.name:
                guarded[guard.name] = guard.points
            else:
                domain = guard.points
    return Limits(domain, guarded, list(guards.values()))


def check_measurable(limits: Limits, old_footage: Mapping[str, Sequence[Frame]], old_classes: Sequence[str]) -> None:
    """Refuse unless each old domain has a box, and some old domain has a box of each guarded class and slice.

    The new footage does not count, since it cannot show what the model has lost. Nor can a new class lose anything.
    """
    for domain, frames in old_footage.items():
        if not box_counts(frames, len(old_classes)).any():
            raise InputError(
                f'No check image of "{domain}" has a box, so the gate cannot tell what is lost there. Supply labelled '
                f'images that the model never trained on, with --check-data {domain}=PATH.'
            )
    frames = [frame for frames in old_footage.values() for frame in frames]
    index, guards = AttributeIndex(frames), [Guard(AP, name, None, points) for name, points in limits.classes.items()]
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
                f'{names} and that the model never trained on, with --check-data {next(iter(old_footage))}=PATH, or '
                'leave that limit out.'
            )


def _parse_guard(text: str, measure: str, classes: Sequence[str]) -> Guard:
    flag, by_name = FLAGS[measure], {normalize_name(name): name for name in classes}
    target, _, number = text.rpartition('=')
    if not number.strip().replace('.', '', 1).isdecimal():
        raise InputError(
            f'{flag} takes POINTS or CLASS=POINTS or CLASS@SLICE=POINTS, as in 1.5, person=0.5 or person@small=1, and '
            f'got "{text}".'
        )
    is_whole = '@' not in target or normalize_name(target) in by_name
    name, _, part = (target, '', None) if is_whole else target.partition('@')
    if name.strip() and normalize_name(name) not in by_name:
        raise InputError(f'{flag} has "{name}", which the model lacks. {suggestion(name, classes)}')
    return Guard(
        measure, by_name.get(normalize_name(name)), None if part is None else str(Slice.parse(part)), float(number)
    )


def _is_measurable(guard: Guard, frames: Sequence[Frame], index: AttributeIndex, old_classes: Sequence[str]) -> bool:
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


def _causes(missing: Sequence[Guard], frames: Sequence[Frame], index: AttributeIndex) -> Iterator[str]:
    """What the check images have in place of the attributes that the guards name."""
    for key in (key for guard in missing for key in guard.part.attributes):
        if key in index.keys:
            yield f'Their values of {key} are: {listing(index.values(key), 30)}. '
        else:
            yield f'Their attributes are: {listing(index.keys, 30)}. '
        if lost_attributes(frames):
            yield f'Some of them {NOT_STORED_NOTE}. '
