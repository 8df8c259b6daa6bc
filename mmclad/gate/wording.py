"""The gate's verdict in sentences, which the terminal, the report and exports share."""

from collections.abc import Callable, Sequence

from mmclad.datasets.coverage import ENOUGH
from mmclad.gate.verdict import BETTER, UNCHANGED, WORSE, GateLine, Verdict

_CHANGES = {BETTER: 'got better', WORSE: 'got worse', UNCHANGED: 'did not surely change'}
# For each kind of reservation: its sentence, and how a class is named in it.
_RESERVATIONS: dict[str, tuple[str, Callable[[GateLine], str]]] = dict(
    unguarded_falls=(
        'These fell, but not surely past their limit: {}. To guard a class closely, give --max-drop CLASS=POINTS.',
        lambda line: f'{line.name} by {line.drop:.1f}',
    ),
    falls_at_thresholds=(
        "The thresholds must be replaced by this run's own, which every export carries. "
        "At the parent's, these fell: {}.",
        lambda line: f'{line.label} by {line.drop:.1f}',
    ),
    not_measured=(
        'Not measured, since no check image has a box of them: {}. Supply images with --check-data or --val-data.',
        lambda line: line.label or 'any class',
    ),
    too_few_boxes=(
        f'Too few boxes to judge (under {ENOUGH}): {{}}.',
        lambda line: f'{line.label} ({line.boxes})',
    ),
    uncertain=(
        'The check set is too small to tell for {}: other images could give another verdict. Hold out more footage.',
        lambda line: line.label or 'the mean',
    ),
    without_labels=(
        'Judged without labels, by what the earlier models found: {}. Supply labelled images with --check-data.',
        lambda line: f'{line.boxes} confident boxes',
    ),
)


def headline(verdict: Verdict, name: str) -> str:
    """What became of the new domain, which has this name."""
    if not (line := verdict.new_line):
        return f'The new domain, {name}, was not measured: it has no held-out labels that a person made.'
    gap = line.since_parent
    return (
        f'The new domain, {name}, {_CHANGES[verdict.new_domain]}: {verdict.metric} went from {gap.baseline:.1f} to '
        f'{gap.other:.1f} (95% of the change: {gap.low:+.1f} to {gap.high:+.1f}).'
    )


def verdict_notes(verdict: Verdict) -> list[str]:
    """A sentence for what failed, and one for each kind of reservation, which names every domain and class."""
    notes = []
    if failed := [line.subject for line in verdict.failed_lines]:
        notes.append(f'These fell by more than their limit: {", ".join(failed)}.')
    for kind, lines in verdict.reservations.items():
        sentence, label = _RESERVATIONS[kind]
        notes += [sentence.format(_by_place(lines, label))] if lines else []
    if verdict.maybe_trained_on:
        notes.append(
            f'The check images of {", ".join(verdict.maybe_trained_on)} may have been trained on, so their scores may '
            'be too high and their losses overstated.'
        )
    if not verdict.gain_measured and verdict.is_update:
        notes.append(
            'The gain on the new footage was not measured. To see it, repeat the command with --resume and labelled '
            'frames as --val-data.'
        )
    if failures := [earlier for earlier in verdict.earlier if not earlier['passed']]:
        subjects = dict.fromkeys(subject for earlier in failures for subject in earlier['failed'])
        notes.append(f'With other limits or check images, this model failed before, for: {", ".join(subjects)}.')
    return notes


def _by_place(lines: Sequence[GateLine], label: Callable[[GateLine], str]) -> str:
    places: dict[str, list[str]] = {}
    for line in lines:
        places.setdefault(line.place, []).append(label(line))
    return '; '.join(f'{", ".join(labels)} in {place}' for place, labels in places.items())
