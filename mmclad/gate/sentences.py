"""The sentences that say a verdict: what became of each domain, what failed, and every reservation."""

from collections.abc import Callable, Iterator, Sequence

from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import listing
from mmclad.gate.evidence import NEW, OLD
from mmclad.gate.limits import KEPT
from mmclad.gate.review import Review
from mmclad.gate.verdict import BETTER, UNCHANGED, WORSE, GateLine, Verdict

_CHANGES = {BETTER: 'got better', WORSE: 'got worse', UNCHANGED: 'did not surely change'}

# For each kind of reservation: its sentence, and how a class is named in it.
_RESERVATIONS: dict[str, tuple[str, Callable[[GateLine], str]]] = dict(
    unguarded_falls=(
        'These fell, but not surely past their limit: {}. To guard a class closely, give --max-drop CLASS=POINTS.',
        lambda line: f'{line.name} by {line.drop:.1f}',
    ),
    falls_at_thresholds=(
        "The thresholds must be replaced by the new model's own. At the old model's, these fell: {}.",
        lambda line: f'{line.label} by {line.drop:.1f}',
    ),
    not_measured=(
        'Not measured, since no check image has a box of them: {}.',
        lambda line: line.label or 'any class',
    ),
    never_found=(
        'Not guarded, since the old model never finds these in the check images: {}.',
        lambda line: line.name or 'any class',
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
        'Judged without labels, by what the earlier models found: {}.',
        lambda line: f'{line.boxes} confident boxes',
    ),
)


def headline(verdict: Verdict, name: str) -> str:
    """What became of an update's new domain, which has this name."""
    if line := verdict.new_line:
        return f'The new domain, {name}, {_change_text(line, verdict.metric)}'
    if verdict.review:
        return f'The new domain, {name}, {_CHANGES[verdict.new_domain]}, by the answers to a review.'
    return f'The new domain, {name}, was not measured: it has no held-out labels that a person made.'


def headlines(verdict: Verdict) -> list[str]:
    """What became of each labelled domain, a new one first, and what any answers showed."""
    means = sorted(
        (line for line in verdict.lines if not line.name and line.boxes), key=lambda line: line.footage != NEW
    )
    sentences = [f'{line.place} {_change_text(line, verdict.metric)}' for line in means]
    if review := verdict.review:
        sentences.append(f'The objects found changed by {review.found}, and the false alarms by {review.false_alarms}.')
    return sentences


def _change_text(line: GateLine, metric: str) -> str:
    gap = line.since_parent
    return (
        f'{_CHANGES[line.change]}: {metric} went from {gap.baseline:.1f} to {gap.other:.1f} '
        f'(95% of the change: {gap.low:+.1f} to {gap.high:+.1f}).'
    )


def failures(verdict: Verdict) -> str:
    """Why a verdict is no pass, in a few words."""
    fallen = [line.subject for line in verdict.failed_lines if not line.lacks_gain]
    causes = [f'{listing(fallen)} fell too far'] if fallen else []
    causes += [f'{line.subject} gained too little' for line in verdict.failed_lines if line.lacks_gain]
    causes += [f'{subject} got worse' for subject in (verdict.review.failures if verdict.review else ())]
    return ', and '.join(causes)


def review_caption(review: Review) -> list[str]:
    """What the table of a review rests on, and what it leaves out."""
    unsure = f' Another {review.unsure} were unsure, and the intervals allow for either.' if review.unsure else ''
    return [
        f'By {review.answered} answers on {review.disagreements} disagreements, over {review.frames} frames.',
        f'This does not judge how tight the boxes are, or objects that both models miss.{unsure}',
    ]


def _review_notes(review: Review) -> Iterator[str]:
    if review.failures:
        yield f'By the answers, these surely got worse: {", ".join(review.failures)}.'
    if review.false_alarms.low > 0 and 'false alarms' not in review.failures:
        yield f'There are surely more false alarms: {review.false_alarms}.'
    if review.more_answers:
        needed = f'More answers are needed to tell whether more objects are found: about {review.more_answers}.'
        unasked = review.answered + review.unsure + review.more_answers
        if unasked <= review.questions:
            yield f'{needed} Go on in review.html.'
        elif review.unsure >= review.more_answers:
            yield f'{needed} Look again at the unsure ones in review.html.'
        else:
            yield f'{needed} Repeat mmclad diff with --questions {unasked}. The page remembers the answers so far.'


def verdict_notes(verdict: Verdict) -> list[str]:
    """A sentence for what failed, and one for each kind of reservation, which names every domain and class."""
    notes = []
    if failed := [line.subject for line in verdict.failed_lines if not line.lacks_gain]:
        notes.append(f'These fell by more than their limit: {", ".join(failed)}.')
    notes += [f'{line.subject} must gain {line.min_gain:g} points.' for line in verdict.lines if line.lacks_gain]
    notes += _review_notes(verdict.review) if verdict.review else ()
    if verdict.dropped_classes:
        notes.append(
            f'The new model dropped these classes, which are not judged: {", ".join(verdict.dropped_classes)}.'
        )
    for kind, lines in _noted(verdict).items():
        sentence, label = _RESERVATIONS[kind]
        notes += [sentence.format(_by_place(lines, label))] if lines else []
    if verdict.is_update and (verdict.reservations['not_measured'] or verdict.reservations['without_labels']):
        notes.append('To judge the update on further labels, run: mmclad gate RUN --data DOMAIN=PATH.')
    if verdict.maybe_trained_on:
        notes.append(
            f'The check images of {", ".join(verdict.maybe_trained_on)} may have been trained on, so their scores may '
            'be too high and their losses overstated.'
        )
    if not verdict.gain_measured and verdict.is_update:
        notes.append(
            'The gain on the new footage was not measured. To see it, answer the questions of mmclad diff on other '
            'footage, or repeat the command with --resume and labelled frames as --val-data.'
        )
    if refusals := [earlier for earlier in verdict.earlier if not earlier['passed']]:
        subjects = dict.fromkeys(subject for earlier in refusals for subject in earlier['failed'])
        notes.append(f'With other limits or check images, this model failed before, for: {", ".join(subjects)}.')
    return notes


def _noted(verdict: Verdict) -> dict[str, list[GateLine]]:
    """The reservations by sentence. A class that only kept boxes can guard is named once, and not in each domain."""
    lines = verdict.reservations
    by_boxes = {line.name for line in verdict.kept_lines if line.name and line.footage == OLD}
    unmeasured = [line for line in lines['not_measured'] if line.measure != KEPT]
    lines['never_found'] = [line for line in lines['not_measured'] if line.measure == KEPT]
    lines['not_measured'] = [line for line in unmeasured if line.footage != NEW or line.name not in by_boxes]
    return {kind: lines[kind] for kind in _RESERVATIONS}


def _by_place(lines: Sequence[GateLine], label: Callable[[GateLine], str]) -> str:
    places: dict[str, list[str]] = {}
    for line in lines:
        places.setdefault(line.place, []).append(label(line))
    return '; '.join(f'{", ".join(labels)} in {place}' for place, labels in places.items())
