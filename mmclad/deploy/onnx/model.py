"""An exported graph as a detector. It needs onnxruntime, and no torch."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from PIL import Image

from mmclad.boxes import Boxes
from mmclad.deploy.models import Model, pixels_of
from mmclad.deploy.onnx.foreign import ForeignGraph
from mmclad.deploy.onnx.layouts import foreign_model
from mmclad.errors import InputError, as_input_error
from mmclad.files import check_format, read_json

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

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


def _session_of(name: str, graph: bytes | str, threads: int = 0) -> 'InferenceSession':
    check_installed(name, 'onnxruntime')
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    with as_input_error(f'onnxruntime cannot run the graph of {name}'):
        return onnxruntime.InferenceSession(graph, options, providers=CPU)


class OnnxModel(Model):
    """Runs a graph that ``export`` wrote, as its ``model.json`` says. With 0 ``threads``, the runtime chooses."""

    def __init__(
        self, name: str, graph: 'bytes | InferenceSession', description: Mapping[str, Any], threads: int = 0
    ) -> None:
        self.name = name
        self.classes = list(description['classes'])
        self.shipped = dict(thresholds=description['thresholds'], threshold_rule=description.get('threshold_rule'))
        self._size = description['width'], description['height']
        self._frames = description['frames']
        self._session = _session_of(name, graph, threads) if isinstance(graph, bytes) else graph

    @classmethod
    def open(cls, path: Path) -> Model:
        """That of an export's folder, of the graph in it, or of another maker's graph."""
        file = path / GRAPH if path.is_dir() else path
        if not file.is_file():
            raise InputError(f'{file} does not exist.')
        # By its path, since a large graph keeps its weights in files beside it.
        session = _session_of(str(path), str(file))
        graph = ForeignGraph(file, session)
        # The tensors decide, since another maker's graph may lie beside any JSON file.
        if set(graph.inputs) != {INPUT} or set(graph.outputs) != set(OUTPUTS):
            return foreign_model(graph)
        described = next(filter(Path.is_file, (file.with_suffix('.json'), file.with_name(DESCRIPTION))), None)
        if not described:
            raise graph.refusal(f'it needs the {DESCRIPTION} that mmclad exported with it, in the same folder')
        description = read_json(described)
        check_format(description, MODEL_FORMAT, described)
        with as_input_error(str(described)):
            return cls(str(path), session, description)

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
