"""The one pass of the model over the footage. What it finds goes to disk, so hours of video fit in memory."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmclad.datasets.footage import Footage, Still, warn_of_unreadable
from mmclad.datasets.near_duplicates import fingerprint, is_near
from mmclad.deploy.predict import Predictor
from mmclad.deploy.selection.choice import Candidates, class_worth
from mmclad.engine.progress import ProgressBar
from mmclad.errors import InputError
from mmclad.evaluation.detections import ImageDetections

_MOST_BOXES = 100
_STATUS = 'looking through the footage'


@dataclass(frozen=True)
class Survey:
    """The stills that differ from the one before them, and what the model made of each."""

    stills: list[Still]
    seen: int  # with those that were passed over
    candidates: Candidates
    _boxes: np.ndarray  # for each still, rows of x, y, width, height, score and label; a score of -1 pads

    def detections(self, row: int, least: np.ndarray) -> ImageDetections:
        """The boxes of one still that reach the ``least`` score of their class."""
        boxes = self._boxes[row]
        kept = boxes[boxes[:, 4] >= least[boxes[:, 5].astype(int)].astype(boxes.dtype)].astype(np.float64)
        return kept[:, :4], kept[:, 4], kept[:, 5].astype(np.int64)


class _Rows:
    """An array that grows by rows in a file."""

    def __init__(self, path: Path, dtype: type) -> None:
        self._path, self._dtype = path, dtype

    def extend(self, rows: list[np.ndarray]) -> None:
        self._shape = rows[0].shape
        with self._path.open('ab') as file:
            file.write(np.array(rows, self._dtype).tobytes())

    def array(self) -> np.ndarray:
        return np.memmap(self._path, self._dtype, 'r').reshape(-1, *self._shape)


def evened(features: np.ndarray) -> np.ndarray:
    """Square roots of the features. A few channels fire rarely but strongly, and would rule any distance."""
    return np.sign(features) * np.sqrt(np.abs(features))


def survey(predictor: Predictor, footage: Footage, known: np.ndarray, scratch: Path, bar: ProgressBar) -> Survey:
    """Look at all the footage. ``known`` has the fingerprints of the images that the run has."""
    worth, boxes = (_Rows(scratch / name, np.float32) for name in ('worth', 'boxes'))
    features, prints = (_Rows(scratch / name, np.float16) for name in ('features', 'fingerprints'))
    stills: list[Still] = []
    is_known: list[bool] = []
    waiting: deque[np.ndarray] = deque()
    seen = 0

    def changing_stills() -> Iterator[Still]:
        """While the car stands, the model has nothing to do."""
        nonlocal seen
        last, unreadable = None, []
        for seen, still in enumerate(footage, 1):  # noqa: B007
            try:
                print_ = fingerprint(still.source if still.pixels is None else still.pixels)
            except InputError:
                unreadable.append(still.source)
                print_ = None
            if print_ is None or (last is not None and is_near(print_, last[None])):
                bar.advance(1, _STATUS)
            else:
                waiting.append(last := print_)
                yield still
        warn_of_unreadable(unreadable, seen)

    with closing(predictor.chunks(changing_stills())) as chunks:
        for chunk, images in chunks:
            results = predictor.detect_and_describe(images, partial(bar.advance, status=_STATUS))
            stills += chunk
            worth.extend([class_worth(scores, labels, len(predictor.classes)) for (_, scores, labels), _ in results])
            boxes.extend([_padded(detections) for detections, _ in results])
            features.extend([evened(row) for _, row in results])
            prints.extend(chunk_prints := [waiting.popleft() for _ in chunk])
            is_known += (is_near(print_, known) for print_ in chunk_prints)
    candidates = Candidates(worth.array(), features.array(), prints.array(), np.array(is_known))
    return Survey(stills, seen, candidates, boxes.array())


def _padded(detections: ImageDetections) -> np.ndarray:
    rows = np.column_stack(detections)[np.argsort(-detections[1], kind='stable')[:_MOST_BOXES]]
    return np.r_[rows, np.full((_MOST_BOXES - len(rows), 6), -1)]
