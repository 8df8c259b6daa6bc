"""An ONNX file of another maker: its tensors, the names of its labels, and the refusal of one that we cannot read."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.datasets.formats.text_files import read_class_list
from mmclad.errors import InputError, as_input_error, listing

UNUSED = '-'  # the name of a label that stands for no class

_CLASS_LISTS = ('classes.txt', 'labels.txt')
_NUMPY_TYPES = dict(float='float32', double='float64')
_USUAL_SIDE = 640
_WRAPPER = """\
import cv2, onnxruntime, mmclad.api, mmclad.boxes
class Wrapped:
    classes = ['car', 'person']  # adapt: the name of each label
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
    def __call__(self, images):
        return [self.find(image) for image in images]
    def find(self, image):
        pixels = cv2.resize(image, {size}){prepare}  # adapt: as in its training
        xyxy, scores, labels = self.session.run(None, {{{feeds}}})  # adapt: its inputs and outputs
        xyxy = xyxy.reshape(-1, 4) / ({size} * 2) * (image.shape[1::-1] * 2)
        return mmclad.boxes.Boxes(xyxy, scores.ravel(), labels.ravel())
print(mmclad.api.gate(Wrapped('old.onnx'), Wrapped({path!r}), data={{'day': 'day-val'}}).passed)"""


class ForeignGraph:
    """A file that onnxruntime has loaded."""

    def __init__(self, path: Path, session: Any) -> None:
        self.path = path
        self.inputs = {tensor.name: tensor for tensor in session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in session.get_outputs()}
        self.metadata: Mapping[str, str] = session.get_modelmeta().custom_metadata_map
        self._session = session

    def fixed_shape(self, name: str) -> list[int | None]:
        """An input's shape, with None where it takes any length."""
        return [length if isinstance(length, int) and length > 0 else None for length in self.inputs[name].shape]

    def input_type(self, name: str) -> str:
        """An input's type, as numpy calls it."""
        return _type_of(self.inputs[name])

    def run(self, rows: Sequence[Mapping[str, np.ndarray]], batch: int) -> list[dict[str, np.ndarray]]:
        """The outputs for each row of inputs. The last batch is filled up with copies."""
        filled = [*rows, *[rows[-1]] * (batch - len(rows))]
        with as_input_error(f'onnxruntime cannot run {self.path}'):
            feeds = {name: np.stack([row[name] for row in filled], dtype=self.input_type(name)) for name in self.inputs}
            outputs = dict(zip(self.outputs, self._session.run(None, feeds), strict=True))
        if not all(isinstance(output, np.ndarray) and output.ndim > 1 for output in outputs.values()):
            raise self.refusal('its outputs are not tensors with a row for each image')
        return [{name: output[at] for name, output in outputs.items()} for at in range(len(rows))]

    def literal(self, key: str, default: Any = None) -> Any:
        """A value of the metadata that is written as in Python."""
        if key not in self.metadata:
            return default
        try:
            return ast.literal_eval(self.metadata[key])
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
            raise self.refusal(f'"{key}" in its metadata is not a plain value') from error

    def label_names(self, numbering: str) -> list[str]:
        """From the metadata, or else from a list beside the graph. ``numbering`` helps a user to write that list."""
        names = self.literal('names')
        if isinstance(names, dict):
            names = [names.get(label, names.get(str(label))) for label in range(len(names))]
        if isinstance(names, list) and all(isinstance(name, str | int) for name in names):
            return list(map(str, names))
        if names is not None:
            raise self.refusal('"names" in its metadata does not name each label from 0 up')
        for file in (self.path.with_suffix('.names'), *map(self.path.with_name, _CLASS_LISTS)):
            if file.is_file():
                return read_class_list(file)
        raise self.names_needed('holds no class names', numbering)

    def names_needed(self, fault: str, numbering: str) -> InputError:
        """The error for a list of names that is missing, or does not fit."""
        return InputError(
            f'{self.path} {fault}. Write {self.path.with_suffix(".names")} with a line for each label from 0 up: its '
            f'class, or "{UNUSED}" if it has none. {numbering}'
        )

    def refusal(self, cause: str) -> InputError:
        """The error for a graph that we cannot read. It shows the tensors, and how to use the graph from Python."""
        lines = [
            f'Cannot read {self.path}: {cause}.',
            f'Its inputs: {listing(map(_described, self.inputs.values()))}',
            f'Its outputs: {listing(map(_described, self.outputs.values()))}',
        ]
        if images := [name for name in self.inputs if len(self.fixed_shape(name)) == 4]:
            lines += ['To judge it, wrap it in Python, and adapt the three marked lines:', '', self._wrapper(images[0])]
        return InputError('\n'.join(lines))

    def _wrapper(self, image: str) -> str:
        shape = self.fixed_shape(image)
        has_channels_last = shape[3] == 3
        height, width = shape[1:3] if has_channels_last else shape[2:]
        prepare = '[None]' if has_channels_last else '.transpose(2, 0, 1)[None]'
        if self.input_type(image) != 'uint8':
            prepare += f'.astype({self.input_type(image)!r}) / 255'
        size = width or _USUAL_SIDE, height or _USUAL_SIDE
        feeds = ', '.join(f'{name!r}: {"pixels" if name == image else "..."}' for name in self.inputs)
        return _WRAPPER.format(size=size, prepare=prepare, feeds=feeds, path=str(self.path))


def _type_of(tensor: Any) -> str:
    if not tensor.type.startswith('tensor('):
        return tensor.type
    element = tensor.type.removeprefix('tensor(').removesuffix(')')
    return _NUMPY_TYPES.get(element, element)


def _described(tensor: Any) -> str:
    lengths = ', '.join('?' if length is None else str(length) for length in tensor.shape)
    return f'{tensor.name!r} ({lengths}) {_type_of(tensor)}'
