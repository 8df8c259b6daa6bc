"""An exported graph as a detector. It needs onnxruntime, and no torch."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from mmclad.boxes import Boxes
from mmclad.deploy.models import Model, pixels_of
from mmclad.errors import InputError, as_input_error
from mmclad.files import check_format, read_json

GRAPH = 'model.onnx'
DESCRIPTION = 'model.json'
MODEL_FORMAT = 1
INPUT = 'image'
OUTPUTS = ('boxes', 'scores', 'labels')
CPU = ['CPUExecutionProvider']

_ERRORS_ONLY = 3
_OPENCV = dict(
    nearest=cv2.INTER_NEAREST,
    bilinear=cv2.INTER_LINEAR,
    bicubic=cv2.INTER_CUBIC,
    area=cv2.INTER_AREA,
    lanczos=cv2.INTER_LANCZOS4,
)


def check_installed(subject: str, *packages: str) -> None:
    """Refuse something that needs packages of the ``onnx`` extra, if one is missing."""
    if not all(map(find_spec, packages)):
        raise InputError(f"{subject} needs {' and '.join(packages)}. In a clone of mmclad, run: pip install '.[onnx]'")


class OnnxModel(Model):
    """Runs a graph that ``export`` wrote, as its ``model.json`` says. With 0 ``threads``, the runtime chooses."""

    def __init__(self, name: str, graph: bytes, description: Mapping[str, Any], threads: int = 0) -> None:
        check_installed(name, 'onnxruntime')
        import onnxruntime

        self.name = name
        self.classes = list(description['classes'])
        self.shipped = dict(thresholds=description['thresholds'], threshold_rule=description.get('threshold_rule'))
        self._size = description['width'], description['height']
        self._frames = description['frames']
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ERRORS_ONLY
        with as_input_error(f'onnxruntime cannot run the graph of {name}'):
            self._session = onnxruntime.InferenceSession(graph, options, providers=CPU)

    @classmethod
    def open(cls, path: Path) -> 'OnnxModel':
        """That of an export's folder, or of the graph in it."""
        graph = path / GRAPH if path.is_dir() else path
        described = next(
            (file for file in (graph.with_suffix('.json'), graph.with_name(DESCRIPTION)) if file.is_file()), None
        )
        if not graph.is_file():
            raise InputError(f'{graph} does not exist.')
        if not described:
            raise InputError(f'{graph} needs the {DESCRIPTION} that mmclad exported with it, in the same folder.')
        description = read_json(described)
        check_format(description, MODEL_FORMAT, described)
        with as_input_error(str(described)):
            return cls(str(path), graph.read_bytes(), description)

    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        return [self._boxes(pixels_of(image)) for image in images]

    def as_input(self, image: np.ndarray) -> np.ndarray:
        """A frame of the camera's shape, resized as the run's pipeline does it."""
        interpolation = self._frames['interpolation']
        if self._frames['library'] == 'pillow':
            return np.asarray(Image.fromarray(image).resize(self._size, Image.Resampling[interpolation.upper()]))[None]
        return cv2.resize(image, self._size, interpolation=_OPENCV[interpolation])[None]

    def _boxes(self, image: np.ndarray) -> Boxes:
        """The graph has one size. An image of another shape is padded, since stretching would distort its objects."""
        height, width = image.shape[:2]
        ratio = self._frames['width'] / self._frames['height']
        padded_width = max(width, round(height * ratio))
        padded_height = max(height, round(width / ratio))
        padded = np.pad(image, ((0, padded_height - height), (0, padded_width - width), (0, 0)))
        corners, scores, labels = self._session.run(OUTPUTS, {INPUT: self.as_input(padded)})
        corners = corners * np.tile(np.divide((padded_width, padded_height), self._size), 2)
        return Boxes(corners.clip(0, (width, height) * 2), scores, labels)
