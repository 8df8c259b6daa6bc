"""What the gate judges by: each domain's check images, and what each model found on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmclad.datasets.formats.coco import coco_table, to_coco
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.files import check_format, portable_path, read_json, write_json
from mmclad.runs.check_sets import Provenance
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

OLD = 'old'
NEW = 'new'
MEMORY = 'memory'
LATE_FORMAT = 1


@dataclass(frozen=True)
class Evidence:
    """The images of one domain's old or new footage, or some of the memory, and what each model found on them."""

    domain: str
    footage: str
    frames: Sequence[Frame]
    now: Detections
    parent: Detections
    learned: Detections | None = None  # by the model that had just learned this footage, if it is old
    provenance: Provenance | None = None  # without one, every class is labelled
    supplied: str | None = None  # where its labels came from, if that was after training

    @property
    def is_labelled(self) -> bool:
        """Whether anyone has labelled any class in these images."""
        return self.provenance is None or bool(self.provenance.classes)


def stored_evidence(run: FinishedRun, late: Sequence[Evidence] = ()) -> list[Evidence]:
    """What a finished update stored, with what was found on later labels in its place. ``late`` is not stored yet."""
    parts: list[Evidence] = []
    for column in range(len(run.results.columns)):
        parts += _scored_in_training(run, column)
    for column in range(len(run.domains)):
        parts += late_evidence(run.folder, column)
    by_place = {(part.domain, part.footage): part for part in (*parts, *late)}
    labelled = {part.domain for part in by_place.values() if part.is_labelled}
    return [part for part in by_place.values() if part.is_labelled or part.domain not in labelled]


def late_evidence(folder: RunFolder, column: int) -> list[Evidence]:
    """What was found on the labels of a domain that were supplied after training."""
    path = folder.late_file(column)
    if not path.is_file():
        return []
    content = read_json(path)
    check_format(content, LATE_FORMAT, path)
    return [
        Evidence(
            content['domain'],
            footage,
            coco_table(part['truth'], path, lambda names: list(map(portable_path, names))).frames,
            Detections.from_lists(part['now']),
            Detections.from_lists(part['parent']),
            part['learned'] and Detections.from_lists(part['learned']),
            Provenance(**part['provenance']),
            part['supplied'],
        )
        for footage, part in content['footage'].items()
    ]


def write_late_evidence(folder: RunFolder, column: int, evidence: Evidence, classes: list[str]) -> None:
    """Store evidence from late labels, so that judging again without them cannot give another verdict."""
    by_footage = {}
    for part in (*late_evidence(folder, column), evidence):
        found = dict(now=part.now, parent=part.parent, learned=part.learned)
        by_footage[part.footage] = dict(
            supplied=part.supplied,
            provenance=vars(part.provenance or Provenance(classes)),
            truth=to_coco(part.frames, classes, range(1, len(classes) + 1)),
            **{model: boxes and boxes.as_lists() for model, boxes in found.items()},
        )
    write_json(folder.late_file(column), dict(format=LATE_FORMAT, domain=evidence.domain, footage=by_footage))


def _scored_in_training(run: FinishedRun, column: int) -> Iterator[Evidence]:
    """Old footage is kept apart, since gains on the new could hide losses on it."""
    folder = run.folder
    domain = run.results.columns[column]
    truth = run.truth(column)
    parent = run.predicted(0, column, truth).found
    now = run.predicted(1, column, truth).found
    # Late labels change the check set, but not these images.
    has_boxes = any(len(frame.boxes) for frame in truth.frames)
    provenance = run.check_sets[column].provenance if has_boxes else Provenance([])
    old = read_json(folder.learned_file(column))['images'] if column < run.results.known else 0
    if old:
        learned = Detections.read(folder.learned_file(column), truth)
        on_old = [found.only(found.images < old) for found in (now, parent, learned)]
        yield Evidence(domain, OLD, truth.frames[:old], on_old[0], on_old[1], on_old[2], provenance)
    if new := truth.frames[old:]:
        yield Evidence(domain, NEW, new, _after(now, old), _after(parent, old), provenance=provenance)


def _after(found: Detections, skipped: int) -> Detections:
    return replace(found, images=found.images - skipped).only(found.images >= skipped)
