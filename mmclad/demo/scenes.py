"""Draws street scenes in four domains, and writes them in SODA10M's layout or as a video."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mmclad.datasets.images import open_rgb
from mmclad.files import read_json, write_json

Colour = tuple[int, int, int]
Material = Literal['paint', 'glass', 'tyre', 'skin', 'lamp']
# A shape, its material, and its left, top, right and bottom as fractions of the object's box.
Part = tuple[Literal['rectangle', 'ellipse'], Material, float, float, float, float]
WIDTH = 160
HEIGHT = 96
_HORIZON = 30

# Where `write_scenes` puts the night scenes.
NIGHT_IMAGES = Path('SSLAD-2D/labeled/val')
NIGHT_LABELS = Path('SSLAD-2D/labeled/annotations/instance_val.json')


@dataclass(frozen=True)
class Sprite:
    """The drawing of one class, and its usual size in pixels."""

    width: int
    height: int
    parts: Sequence[Part]

    def draw(self, canvas: ImageDraw.ImageDraw, box: Sequence[int], colours: dict[Material, Colour]) -> None:
        """Draw the object so that it fills a box."""
        x, y, width, height = box
        for shape, material, left, top, right, bottom in self.parts:
            corners = (
                x + left * (width - 1),
                y + top * (height - 1),
                x + right * (width - 1),
                y + bottom * (height - 1),
            )
            getattr(canvas, shape)(corners, fill=colours[material])


def _wheels(top: float, width: float, *lefts: float) -> list[Part]:
    return [('ellipse', 'tyre', left, top, left + width, 1) for left in lefts]


def _windows(*lefts: float) -> list[Part]:
    return [('rectangle', 'glass', left, 0.15, left + 0.15, 0.5) for left in lefts]


SPRITES = dict(
    Pedestrian=Sprite(12, 28, [
        ('ellipse', 'skin', 0.2, 0, 0.8, 0.25),
        ('rectangle', 'paint', 0, 0.25, 1, 0.62),
        ('rectangle', 'tyre', 0.15, 0.62, 0.38, 1),
        ('rectangle', 'tyre', 0.62, 0.62, 0.85, 1),
    ]),
    Cyclist=Sprite(22, 26, [
        *_wheels(0.62, 0.42, 0, 0.58),
        ('rectangle', 'paint', 0.35, 0.22, 0.65, 0.72),
        ('ellipse', 'skin', 0.36, 0, 0.66, 0.24),
    ]),
    Car=Sprite(34, 18, [
        ('rectangle', 'glass', 0.25, 0, 0.75, 0.4),
        ('rectangle', 'paint', 0, 0.38, 1, 0.8),
        ('rectangle', 'lamp', 0.9, 0.42, 1, 0.58),
        *_wheels(0.62, 0.2, 0.1, 0.68),
    ]),
    Truck=Sprite(40, 30, [
        ('rectangle', 'paint', 0, 0, 0.68, 0.8),
        ('rectangle', 'glass', 0.72, 0.3, 1, 0.55),
        ('rectangle', 'lamp', 0.72, 0.55, 1, 0.8),
        *_wheels(0.74, 0.19, 0.05, 0.3, 0.76),
    ]),
    Tram=Sprite(48, 24, [
        ('rectangle', 'paint', 0, 0, 1, 0.85),
        *_windows(0.06, 0.3, 0.54, 0.78),
        *_wheels(0.74, 0.13, 0.12, 0.75),
    ]),
    Tricycle=Sprite(28, 22, [
        ('rectangle', 'paint', 0, 0.4, 0.6, 0.75),
        ('rectangle', 'lamp', 0.66, 0.25, 0.85, 0.7),
        ('ellipse', 'skin', 0.62, 0, 0.88, 0.28),
        *_wheels(0.66, 0.26, 0, 0.3, 0.74),
    ]),
)  # fmt: skip


@dataclass(frozen=True)
class Scenery:
    """The tags of a domain, and the colours that it is drawn in."""

    location: str
    period: str
    weather: str
    sky: Colour
    skyline: Colour
    road: Colour
    light: tuple[float, float, float]  # how much of each colour channel the objects reflect
    tyre: Colour = (20, 20, 25)


DOMAINS = (
    Scenery('Citystreet', 'Daytime', 'Clear', (140, 190, 245), (190, 165, 145), (150, 148, 145), (1, 1, 1)),
    Scenery('Highway', 'Daytime', 'Overcast', (205, 208, 214), (70, 125, 70), (112, 114, 120), (0.9, 0.9, 0.9)),
    Scenery('Citystreet', 'Night', 'Clear', (8, 10, 30), (28, 26, 44), (14, 14, 20), (0.55, 0.42, 0.25), (70, 60, 45)),
    Scenery('Countryroad', 'Daytime', 'Rainy', (120, 130, 145), (75, 90, 95), (72, 84, 102), (0.55, 0.65, 0.8)),
)


@dataclass(frozen=True)
class _Shot:
    """What one scene is to show."""

    domain: Scenery
    date: str | None = None
    class_weights: Sequence[int] = (1,) * len(SPRITES)


def write_scenes(root: Path, train: Sequence[int] = (400, 160, 160, 160), test: int = 60, seed: int = 0) -> None:
    """Write a small CLAD-D, with ``train`` scenes of each domain. As in SODA10M, later domains are in the val file."""
    random = np.random.default_rng(seed)
    files = dict(
        train=[DOMAINS[0]] * train[0],
        val=[domain for domain, count in zip(DOMAINS[1:], train[1:], strict=True) for _ in range(count)],
        test=[domain for domain in DOMAINS for _ in range(test)],
    )
    for split, domains in files.items():
        _write_split(root, split, list(map(_Shot, domains)), random)


def write_stream_scenes(root: Path, per_segment: int = 160, test: int = 60, seed: int = 0) -> None:
    """Write CLAD-C's six drives. As on real ones, most objects are cars, and the other classes come in bursts."""
    random = np.random.default_rng(seed)
    day, highway, night, rain = DOMAINS
    drives = [
        (day, '20191111', (4, 2, 10, 2, 2, 2)),
        (night, '20191111', (2, 0, 10, 1, 0, 0)),
        (highway, '20191117', (0, 0, 10, 4, 1, 0)),
        (night, '20191117', (0, 2, 10, 0, 2, 1)),
        (rain, '20191120', (2, 1, 10, 0, 0, 1)),
        (night, '20191121', (0, 0, 10, 2, 0, 0)),
    ]
    files = dict(
        train=[_Shot(day, '20181015')] * test,
        val=[_Shot(*drive) for drive in drives for _ in range(per_segment)] + [_Shot(night, '20190705')] * test,
        test=[_Shot(domain, '20191201') for domain in DOMAINS for _ in range(test)],
    )
    for split, shots in files.items():
        _write_split(root, split, shots, random)


def write_drive(video: Path, scenes: Path, frames: int) -> None:
    """Write night scenes into the folder ``scenes``, and the same pictures as a video."""
    write_scenes(scenes, train=(0, 0, frames, 0), test=0, seed=1)
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*'MJPG'), 1, (WIDTH, HEIGHT))
    for image in sorted((scenes / NIGHT_IMAGES).iterdir()):
        writer.write(cv2.cvtColor(np.asarray(open_rgb(image)), cv2.COLOR_RGB2BGR))
    writer.release()


def label_picks(picks: Sequence[dict[str, Any]], scenes: Path, labels: Path) -> None:
    """Write a COCO file with the generator's own boxes for these image records of the drive."""
    content = read_json(scenes / NIGHT_LABELS)
    names = {pick['frame'] + 1: pick['file_name'] for pick in picks}
    images = [dict(image, file_name=names[image['id']]) for image in content['images'] if image['id'] in names]
    boxes = [box for box in content['annotations'] if box['image_id'] in names]
    write_json(labels, dict(content, images=images, annotations=boxes))


def _write_split(root: Path, split: str, shots: Sequence[_Shot], random: np.random.Generator) -> None:
    folder = root / 'SSLAD-2D' / 'labeled'
    (folder / split).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, shot in enumerate(shots, 1):
        name = f'generated_{split}_{image_id:05}.jpg'
        domain = shot.domain
        image, objects = _draw_scene(domain, shot.class_weights, random)
        image.save(folder / split / name, quality=92)
        tags = dict(city='Shanghai', location=domain.location, period=domain.period, weather=domain.weather)
        if shot.date:
            tags |= dict(date=shot.date, time=f'{10 + image_id // 3600}:{image_id // 60 % 60:02}:{image_id % 60:02}')
        images.append(dict(id=image_id, file_name=name, width=WIDTH, height=HEIGHT, **tags))
        for label, box in objects:
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label + 1)
            annotations.append(dict(**ids, bbox=box, area=box[2] * box[3], iscrowd=0, occluded=1))
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(SPRITES)]
    content = dict(
        info=dict(description='Generated scenes'), images=images, annotations=annotations, categories=categories
    )
    write_json(folder / 'annotations' / f'instance_{split}.json', content)


def _draw_scene(
    domain: Scenery, class_weights: Sequence[int], random: np.random.Generator
) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    image = Image.new('RGB', (WIDTH, HEIGHT), domain.sky)
    canvas = ImageDraw.Draw(image)
    for left in range(0, WIDTH, 16):
        draw = canvas.rectangle if domain.location == 'Citystreet' else canvas.ellipse
        draw(
            (left, int(random.integers(2, 22)), left + 18, 2 * _HORIZON),
            _shade(domain.skyline, random.uniform(0.7, 1.2)),
        )
    canvas.rectangle((0, _HORIZON, WIDTH, HEIGHT), _shade(domain.road, random.uniform(0.9, 1.1)))
    for left in range(-int(random.integers(24)), WIDTH, 24):
        canvas.line((left, 66, left + 11, 66), _shade((235, 235, 225), domain.light))

    objects = _place_objects(np.repeat(range(len(SPRITES)), class_weights), random)
    for label, box in objects:
        paint = random.permutation([230, int(random.integers(30, 200)), 40]).tolist()
        lit: dict[Material, Any] = dict(paint=paint, glass=(190, 230, 250), skin=(240, 195, 160))
        colours = {material: _shade(colour, domain.light) for material, colour in lit.items()}
        list(SPRITES.values())[label].draw(canvas, box, {**colours, 'tyre': domain.tyre, 'lamp': (255, 240, 150)})

    if domain.weather == 'Rainy':
        for x, y in random.integers((WIDTH, HEIGHT), size=(60, 2)).tolist():
            canvas.line((x, y, x - 2, y + 7), (175, 185, 205))
        image = image.filter(ImageFilter.GaussianBlur(0.7))
    noisy = np.asarray(image) + random.normal(0, 4, (HEIGHT, WIDTH, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def _place_objects(labels: np.ndarray, random: np.random.Generator) -> list[tuple[int, list[int]]]:
    """A few objects side by side on the road, the nearer ones larger."""
    objects: list[tuple[int, list[int]]] = []
    left = int(random.integers(16))
    while True:
        label = int(labels[random.integers(len(labels))])
        bottom = int(random.integers(_HORIZON + 14, HEIGHT))
        sprite = list(SPRITES.values())[label]
        scale = 0.5 + 0.7 * bottom / HEIGHT
        width = round(sprite.width * scale)
        height = round(sprite.height * scale)
        if left + width > WIDTH:
            return objects
        objects.append((label, [left, bottom - height, width, height]))
        left += width + int(random.integers(2, 20))


def _shade(colour: Colour, factor: float | Sequence[float]) -> Colour:
    red, green, blue = np.multiply(colour, factor).clip(0, 255).astype(int).tolist()
    return red, green, blue
