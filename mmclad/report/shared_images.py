"""Finds the labelled images on which the final models of two versions were both scored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.datasets.frames import STORED_FROM, Frame
from mmclad.evaluation.detections import Detections, Predicted, pool
from mmclad.evaluation.summary import first_rows
from mmclad.gate.evidence import stored_evidence
from mmclad.runs.run import FinishedRun

# The class, the box and the crowd flag of each object in an image.
Objects = tuple[tuple[str, tuple[float, ...], bool], ...]
# An image's content, its objects, and how many copies of it came before.
ImageKey = tuple[str, Objects, int]


def shared_classes(first: FinishedRun, second: FinishedRun) -> list[str]:
    """The classes of either run, which the labels of ``shared_images`` stand for."""
    return list(dict.fromkeys([*first.classes, *second.classes]))


def shared_images(first: FinishedRun, second: FinishedRun) -> dict[str, tuple[Predicted, Predicted]]:
    """For each domain, what each run found on the images that have the same content and labels in both."""
    classes = shared_classes(first, second)
    contents = _Contents([first, second])
    ours = _final_predictions(first, second, classes, contents)
    theirs = _final_predictions(second, first, classes, contents)
    # The order of the images decides the resamples, so it must not depend on which run is named first.
    leader = min(first, second, key=lambda run: (run.is_update, run.record.id))
    shared = {}
    for name, domain in ours.items():
        if name not in theirs:
            continue
        other = theirs[name]
        in_order = domain.places if leader is first else other.places
        keys = [key for key in in_order if key in domain.places and key in other.places]
        if any(objects for _, objects, _ in keys):
            shared[domain.name] = domain.on(keys), other.on(keys)
    return shared


class _Contents:
    """Tells an image's content from the check sets, which name each image by its hash and keep its first name."""

    def __init__(self, runs: Sequence[FinishedRun]) -> None:
        self._runs = runs
        self._by_run: dict[str, dict[tuple[str, Objects], set[str]]] = {}
        self._hashes = {frame.path.name for run in runs for check in run.check_sets for frame in check.frames}

    def of(self, name: str, objects: Objects, run: FinishedRun) -> str:
        """The content of an image that a run was scored on. Its name stands in if no check set has it."""
        # A name with the same boxes is the same image in any run. A name alone, such as 0001.jpg, is not.
        for known in [run, *self._runs] if objects else [run]:
            hashes = self._hashes_by_name(known).get((name, objects), set())
            if len(hashes) == 1:
                return min(hashes)
        return name if objects or name in self._hashes else f'{run.record.id}/{name}'

    def _hashes_by_name(self, run: FinishedRun) -> dict[tuple[str, Objects], set[str]]:
        if run.record.id not in self._by_run:
            hashes = defaultdict(set)
            for check in run.check_sets:
                for frame in check.frames:
                    hashes[frame.attributes[STORED_FROM], _objects(frame, run.classes)].add(frame.path.name)
            self._by_run[run.record.id] = hashes
        return self._by_run[run.record.id]


class _ScoredDomain:
    """All that one model is known to have found on a domain."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.places: dict[ImageKey, int] = {}  # among the frames of all parts
        self._parts: list[Predicted] = []

    def add(self, part: Predicted, images: Sequence[tuple[str, Objects]]) -> None:
        """Take in further predictions. An image that is known already keeps those that it has."""
        start = sum(len(earlier.frames) for earlier in self._parts)
        copies: Counter[tuple[str, Objects]] = Counter()
        for place, image in enumerate(images, start):
            self.places.setdefault((*image, copies[image]), place)
            copies[image] += 1
        self._parts.append(part)

    def on(self, keys: Sequence[ImageKey]) -> Predicted:
        """The predictions on these images, in this order."""
        whole = pool(self._parts)
        places = [self.places[key] for key in keys]
        new_places = np.full(len(whole.frames), -1)
        new_places[places] = np.arange(len(places))
        found = replace(whole.found, images=new_places[whole.found.images])
        found = found.only(found.images >= 0)
        in_order = found.only(np.argsort(found.images, kind='stable'))
        return Predicted([whole.frames[place] for place in places], in_order)


def _final_predictions(
    run: FinishedRun, other: FinishedRun, classes: list[str], contents: _Contents
) -> dict[str, _ScoredDomain]:
    """What a run's final model found, by the normalized name of the domain."""
    domains: dict[str, _ScoredDomain] = {}
    for owner, name, part in _stored_predictions(run, other):
        objects = [_objects(frame, owner.classes) for frame in part.frames]
        named = zip(part.frames, objects, strict=True)
        images = [(contents.of(frame.path.name, boxes, owner), boxes) for frame, boxes in named]
        labels = np.array(list(map(classes.index, owner.classes)))
        domain = domains.setdefault(normalize_name(name), _ScoredDomain(name))
        domain.add(_relabelled(part, labels), images)
    return domains


def _stored_predictions(run: FinishedRun, other: FinishedRun) -> Iterator[tuple[FinishedRun, str, Predicted]]:
    """Each set of predictions of a run's final model, with the run that stores it and its domain."""
    # An update scores its parent too, on the check sets and on the new domain.
    if child := _child_toward(run, other):
        for evidence in stored_evidence(child):
            if evidence.is_labelled:
                yield child, evidence.domain, Predicted(evidence.frames, evidence.parent)
    if run.is_update:
        for evidence in stored_evidence(run):
            if evidence.is_labelled:
                yield run, evidence.domain, Predicted(evidence.frames, evidence.now)
        return
    learned_in = first_rows(len(run.results.columns), run.results.known)
    for column, name in enumerate(run.results.columns):
        yield run, name, run.predicted(run.last_row, column)
        # A run that was scored on test shares only its check images with its updates.
        check = run.check_sets[column]
        if learned_in[column] == run.last_row and check.images:
            yield run, name, Predicted(check.frames, Detections.join(check.learned))


def _child_toward(ancestor: FinishedRun, descendant: FinishedRun) -> FinishedRun | None:
    """The update of one run that the other is, or descends from, if the folders between them can be found."""
    seen = set()
    version: FinishedRun | None = descendant
    while version and version.record.id not in seen:
        if version.record.parent == ancestor.record.id:
            return version
        seen.add(version.record.id)
        version = version.find_parent()
    return None


def _objects(frame: Frame, classes: Sequence[str]) -> Objects:
    names = [classes[label] for label in frame.labels]
    boxes = map(tuple, frame.boxes.round(2).tolist())
    return tuple(sorted(zip(names, boxes, frame.crowd.tolist(), strict=True)))


def _relabelled(part: Predicted, labels: np.ndarray) -> Predicted:
    frames = [replace(frame, labels=labels[frame.labels]) for frame in part.frames]
    return Predicted(frames, replace(part.found, labels=labels[part.found.labels]))
