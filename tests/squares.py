"""Pictures of a red and a blue square, and a user's own detector of them."""

from types import SimpleNamespace

import numpy as np
from PIL import Image
from support import write


class Squares:
    """Finds the red square as a car and the blue one as a person, a pixel or two off, as ``supervision`` would.

    It may be blind to a class, and may also see a car in the top left corner of every picture.
    """

    def __init__(self, classes=('car', 'person'), blind_to=None, sees_ghosts=False):
        self.classes = list(classes)
        self.blind_to = blind_to
        self.sees_ghosts = sees_ghosts

    def __call__(self, images):
        return [self._find(image) for image in images]

    def _find(self, image):
        corners, names = ([[0, 0, 6, 6]], ['car']) if self.sees_ghosts else ([], [])
        for name, channel in dict(car=0, person=2).items():
            rows, columns = np.nonzero(image[..., channel] > 235)
            if name != self.blind_to and name in self.classes:
                corners.append([columns.min() + 2, rows.min(), columns.max(), rows.max() + 3])
                names.append(name)
        labels = np.array(list(map(self.classes.index, names)))
        return SimpleNamespace(xyxy=np.array(corners), confidence=np.full(len(names), 0.9), class_id=labels)


def write_squares(folder, count=25, seed=0):
    """The pictures have noise for a background, and their labels beside them."""
    random = np.random.default_rng(seed)
    images, boxes = [], []
    folder.mkdir(exist_ok=True)
    for number in range(count):
        pixels = random.integers(0, 200, (8, 12, 3), np.uint8).repeat(10, 0).repeat(10, 1)
        for label, colour in enumerate([(255, 0, 0), (0, 0, 255)]):
            x, y = 60 * label + int(random.integers(30)), int(random.integers(45))
            pixels[y : y + 30, x : x + 30] = colour
            boxes.append(dict(id=len(boxes), image_id=number, category_id=label, bbox=[x, y, 30, 30]))
        Image.fromarray(pixels).save(folder / f'{seed}-{number:02}.png')
        images.append(dict(id=number, file_name=f'{seed}-{number:02}.png', width=120, height=80))
    categories = [dict(id=0, name='car'), dict(id=1, name='person')]
    write(folder / 'labels.json', dict(images=images, annotations=boxes, categories=categories))
    return folder
