"""The page on which a person answers the questions of ``diff``. It is one file, and says nothing of the models."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mmclad.gate.review import REVIEW_FORMAT
from mmclad.report.page import template

PAGE = 'review.html'
_FRAME_SIDE = 960
_CROP_SIDE = 560
# A crop shows this many times its box's longer side, and at least this share of the frame's shorter one.
_CONTEXT = 2.2
_LEAST_CROP = 0.16


@dataclass(frozen=True)
class Pictures:
    """A frame, and for each of its questions a crop. Boxes are in percent of the picture that they are drawn on."""

    frame: str
    by_question: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, pixels: np.ndarray, boxes: Mapping[str, Sequence[float]]) -> 'Pictures':
        """From RGB pixels, and each question's left, top, width and height."""
        image = Image.fromarray(pixels)
        by_question = {}
        for id_, (x, y, width, height) in boxes.items():
            side = min(max(_CONTEXT * max(width, height), _LEAST_CROP * min(image.size), 2), max(image.size))
            sides = np.minimum(side, image.size).round()
            start = (np.array([x + width / 2, y + height / 2]) - sides / 2).clip(0, image.size - sides).round()
            crop = image.crop((start[0], start[1], start[0] + sides[0], start[1] + sides[1]))
            by_question[id_] = dict(
                crop=_data_uri(crop, _CROP_SIDE, quality=92),
                inCrop=_percent([x - start[0], y - start[1], width, height], crop.size),
                inFrame=_percent([x, y, width, height], image.size),
            )
        return cls(_data_uri(image, _FRAME_SIDE, quality=82), by_question)


def review_page(questions: Sequence[Mapping[str, Any]], pictures: Iterable[Pictures]) -> str:
    """The page of some questions, in their order."""
    frames: list[str] = []
    shown: dict[str, dict[str, Any]] = {}
    for part in pictures:
        shown |= {id_: dict(crop, frame=len(frames)) for id_, crop in part.by_question.items()}
        frames.append(part.frame)
    listed = [dict(shown[question['id']], id=question['id'], name=question['class']) for question in questions]
    return template('review.html').render(review=dict(format=REVIEW_FORMAT, questions=listed, frames=frames))


def _percent(box: Sequence[float], size: tuple[int, int]) -> list[float]:
    return (100 * np.divide(box, size * 2)).round(2).tolist()


def _data_uri(image: Image.Image, longest_side: int, quality: int) -> str:
    small = image.copy()
    small.thumbnail((longest_side, longest_side))
    buffer = io.BytesIO()
    small.save(buffer, 'JPEG', quality=quality)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'
