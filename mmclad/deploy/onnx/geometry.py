"""The size of the graph's input: what the run's test pipeline makes of the camera's frames."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
from mmdet.datasets.transforms import Resize

from mmclad.config.experiment import Experiment
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame
from mmclad.datasets.loading import build_pipeline
from mmclad.errors import InputError, listing

# A width and a height.
Size = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """How a frame is resized before the graph, and padded by the pipeline, which the graph does itself."""

    frame_size: Size
    size: Size
    interpolation: str
    library: str  # `cv2` or `pillow`
    padded_size: Size
    padding_colour: tuple[int, ...]  # RGB

    @classmethod
    def of(cls, experiment: Experiment, frame_size: Size, scratch: Path) -> 'Geometry':
        """Found by passing an image of noise through the test pipeline, which may only resize and pad."""
        probe = scratch / 'probe.bmp'
        noise = np.random.default_rng(0).integers(256, size=(*frame_size[::-1], 3), dtype=np.uint8)
        probe.write_bytes(cv2.imencode('.bmp', noise)[1].tobytes())  # imwrite would keep quiet about a full disk
        steps = build_pipeline(experiment.section('test_pipeline'), is_training=False, is_fast=False)
        packed: Any = FrameDataset([Frame.unlabelled(1, probe)], [], steps, test_mode=True)[0]
        pixels = packed['inputs'].permute(1, 2, 0).numpy()[..., ::-1]
        width, height = (np.array(frame_size) * packed['data_samples'].get('scale_factor', 1)).round().astype(int)
        resize = next((step for step in steps if isinstance(step, Resize)), Resize(scale_factor=1.0))
        geometry = cls(
            frame_size,
            (int(width), int(height)),
            resize.interpolation,
            resize.backend,
            (pixels.shape[1], pixels.shape[0]),
            tuple(map(int, pixels[-1, -1])),
        )
        expected = geometry.read(probe)[0]
        if pixels[:height, :width].shape != expected.shape or not np.allclose(
            pixels[:height, :width], expected, atol=1
        ):
            names = listing(type(step).__name__ for step in steps)
            raise InputError(f'The ONNX export takes a test_pipeline that only resizes and pads, and this has {names}.')
        return geometry

    @property
    def scale(self) -> np.ndarray:
        """What a box on the frame is multiplied by, to lie on the graph's input."""
        return np.tile(np.divide(self.size, self.frame_size), 2)

    def read(self, image: Path) -> np.ndarray:
        """An image file as the graph's input."""
        pixels = mmcv.imread(str(image), channel_order='rgb')
        if pixels is None:
            raise InputError(f'Cannot load the image {image}.')
        return mmcv.imresize(pixels, self.size, interpolation=self.interpolation, backend=self.library)[None]
