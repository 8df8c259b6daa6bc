"""``label`` from end to end: tries the teachers, has them label some footage, and writes the folder."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import TuningSpec
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.footage import Footage, warn_of_unreadable
from mmclad.datasets.formats import pre_labels
from mmclad.datasets.formats.coco import TEACHER
from mmclad.datasets.formats.finder import LABEL_COMMAND
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import covering_sample
from mmclad.datasets.images import is_whole, read_header
from mmclad.datasets.near_duplicates import fingerprint, is_near
from mmclad.datasets.unlabelled import LABELS_FORMAT
from mmclad.deploy.models import Model
from mmclad.deploy.teachers import Staff
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, listing
from mmclad.files import write_text
from mmclad.files.outputs import Output
from mmclad.labelling import tracks
from mmclad.labelling.folder import PreLabelled, check_replaceable, write_pre_labels
from mmclad.labelling.fusion import DOUBTFUL, overlaps, sure_and_doubtful
from mmclad.labelling.panel import Panel
from mmclad.logs import ProgressBar
from mmclad.report.label_page import PAGE, label_page
from mmclad.results import Labelling
from mmclad.speedups.switches import tune_process

logger = logging.getLogger(__name__)

EVERY = 0.5  # seconds between a video's frames, by default. Closer ones are near-duplicates to a student
_TRIED_ON = 150  # labelled images
_SAMPLE = 40  # frames of the footage, which show who can see in it
_AT_ONCE = 64
_UNMOVED = 0.7  # the IoU from which an object is where it was


@dataclass(frozen=True)
class Request:
    """What to label, and by whom."""

    student: Model
    teachers: Sequence[Model]  # without any, the student labels
    classes: list[str]
    footage: Sequence[Path]
    every: float | None = None
    labelled: Sequence[Frame] = ()  # a person's, to try the teachers on. Each ignores the classes that it lacks
    to_complete: Sequence[Frame] = ()  # a person's, which lack some classes, and join the footage
    graph: ClassGraph = field(default_factory=ClassGraph.load)
    most: int | None = None  # frames


def label(request: Request, out: Path, ranks: Ranks, flag: str = '--out') -> Labelling:
    """Label the footage into the folder ``out``. All ranks get the result."""
    staff = Staff([*request.teachers, request.student], ranks, job=str(out.absolute()))
    tune_process(TuningSpec())
    result = None
    with ranks.sharing_errors():
        if ranks.is_main:
            with staff.leading():
                result = _Job(request, staff).write(out, flag)
        else:
            staff.serve()
    return Labelling(ranks.gather(result)[0], path=out)  # type: ignore[arg-type]


class _Job:
    """The first rank's work."""

    def __init__(self, request: Request, staff: Staff) -> None:
        self._request = request
        self._staff = staff
        self._classes = request.classes
        teachers = [staff.member(model, self._classes, request.graph) for model in request.teachers]
        student = staff.member(request.student, self._classes, request.graph)
        self._teachers = teachers or [student]
        self._student = student if teachers and student.knows.any() else None
        # The classes that a person has labelled in the frames to complete.
        self._drawn = np.unique([label for frame in request.to_complete for label in frame.labels[~frame.crowd]])
        for teacher in teachers:
            if not teacher.knows.any():
                raise InputError(
                    f'{teacher.name} knows none of {listing(self._classes)}. --class-graph names synonyms.'
                )
        is_known = np.any([member.knows for member in (*teachers, student)], axis=0)
        is_known[[] if request.footage else self._drawn.astype(int)] = True
        if unknown := [name for name, known in zip(self._classes, is_known, strict=True) if not known]:
            raise InputError(
                f'No model here knows {listing(unknown)}. Add a --teacher that does, such as the open-vocabulary '
                'hf://google/owlvit-base-patch32, or name synonyms with --class-graph.'
            )

    def write(self, out: Path, flag: str) -> dict[str, Any]:
        """Gives what ``--json`` prints."""
        request = self._request
        paths = [*request.footage, *(frame.path for frame in request.to_complete)]
        footage = Footage(paths, request.every or EVERY)
        output = Output(out, LABEL_COMMAND, [*pre_labels.NAMES, PAGE], flag)
        check_replaceable(output, footage.files, flag)
        with output.writing() as staged:
            folder = staged / pre_labels.IMAGES
            images = self._copied(footage, folder)
            panel = self._panel([folder / image.name for image in images])
            kept = list(self._thinned(self._labelled(images, folder, panel), folder))
            summary = self._summary(panel, kept, len(images))
            write_pre_labels(staged, kept, self._classes, 'label', origin=TEACHER, format=LABELS_FORMAT, **summary)
            write_text(staged / PAGE, label_page(out.resolve().name, summary, kept, folder))
            check_replaceable(output, footage.files, flag)
        return summary

    def _copied(self, footage: Footage, folder: Path) -> list[PreLabelled]:
        """The teachers then see the very files that the student will."""
        folder.mkdir()
        drawn = {frame.path.resolve(): frame for frame in self._request.to_complete}
        images = []
        unreadable = []
        with closing(ProgressBar(footage.expected_stills)) as bar:
            for still in islice(footage, self._request.most):
                file = folder / still.name
                file.write_bytes(still.content())
                if header := is_whole(file) and read_header(file):
                    own = drawn.get(still.source.resolve())
                    images.append(PreLabelled(still.name, header.size, footage.origin(still), drawn=own))
                else:
                    file.unlink()
                    unreadable.append(still.source)
                bar.advance(1, 'reading the footage')
        warn_of_unreadable(unreadable, len(images) + len(unreadable))
        return images

    def _panel(self, images: Sequence[Path]) -> Panel:
        classes = len(self._classes)
        offered = self._request.labelled
        labelled = covering_sample(offered, _TRIED_ON, classes) if offered else []
        members = len(self._teachers) + bool(self._student)
        sample = images[:: -(-len(images) // _SAMPLE)] if members > 1 else []
        with closing(ProgressBar(members * (len(labelled) + len(sample)))) as bar:
            self._staff.on_images = partial(bar.advance, status='trying the teachers')
            panel = Panel.choose(self._teachers, self._student, labelled, sample)
        for teacher in self._teachers:
            if teacher not in panel.curves:
                logger.warning('%s is no better than the others at any class, so it teaches nothing.', teacher.name)
        return panel

    def _labelled(self, images: Sequence[PreLabelled], folder: Path, panel: Panel) -> Iterator[PreLabelled]:
        thresholds = panel.trial.thresholds
        track_ids = count(1)
        has_tracks = tracks.can_track()
        if not has_tracks and any(image.origin for image in images):
            logger.warning('%s', tracks.MISSING_EXTRA)
        with closing(ProgressBar(len(images) * len(panel.curves))) as bar:
            self._staff.on_images = partial(bar.advance, status='labelling')
            for video, group in groupby(images, lambda image: image.origin.get('video')):
                clip = list(group)
                paths = [folder / image.name for image in clip]
                parts = (panel(paths[start : start + _AT_ONCE]) for start in range(0, len(paths), _AT_ONCE))
                found = [boxes.above(DOUBTFUL * thresholds) for boxes in chain.from_iterable(parts)]
                if video and has_tracks:
                    found = tracks.follow(found, [image.origin['seconds'] for image in clip], thresholds, track_ids)
                for image, boxes in zip(clip, found, strict=True):
                    yield self._settled(image, boxes, thresholds)

    def _settled(self, image: PreLabelled, found: Boxes, thresholds: np.ndarray) -> PreLabelled:
        drawn = None
        if image.drawn:
            found = found[~np.isin(found.labels, self._drawn)]
            boxes = image.drawn.boxes[~image.drawn.crowd]
            drawn = np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]
        sure, doubtful = sure_and_doubtful(found, thresholds, drawn)
        return replace(image, sure=sure, doubtful=doubtful)

    def _thinned(self, images: Iterator[PreLabelled], folder: Path) -> Iterator[PreLabelled]:
        """Of a video, the frames in which the picture or an object has changed since the last one that was kept."""
        last = None
        for image in images:
            if last and _is_unchanged(last, image, folder):
                (folder / image.name).unlink()
            else:
                last = image
                yield image

    def _summary(self, panel: Panel, images: Sequence[PreLabelled], frames: int) -> dict[str, Any]:
        sure = Counter(label for image in images for label in image.sure.labels.tolist())
        doubtful = Counter(label for image in images for label in image.doubtful.labels.tolist())
        per_class = {
            name: dict(panel.describe(label), boxes=sure[label], doubtful=doubtful[label])
            for label, name in enumerate(self._classes)
        }
        teachers = [teacher.name for teacher in self._teachers]
        return dict(teachers=teachers, frames=frames, images=len(images), per_class=per_class)


def _is_unchanged(earlier: PreLabelled, later: PreLabelled, folder: Path) -> bool:
    if not later.origin or later.origin['video'] != earlier.origin.get('video'):
        return False
    # An object whose score hovers around its threshold has not just come.
    before = Boxes.join([earlier.sure, earlier.doubtful])
    has_same_objects = (overlaps(later.sure.xyxy, before.xyxy) >= _UNMOVED).any(1).all()
    return bool(has_same_objects) and is_near(
        fingerprint(folder / later.name), fingerprint(folder / earlier.name)[None]
    )
