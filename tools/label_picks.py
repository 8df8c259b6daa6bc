#!/usr/bin/env python
"""Stands in for a labeller, to measure ``mmclad select``: keeps a COCO file's labels for some of its frames."""

import random
from argparse import ArgumentParser
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mmclad.files import read_json, write_json


def labels_of(labels: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A COCO file's content, with only the images that have these file names."""
    images = [image for image in labels['images'] if image['file_name'] in names]
    ids = {image['id'] for image in images}
    return dict(labels, images=images, annotations=[box for box in labels['annotations'] if box['image_id'] in ids])


def main() -> None:
    """Write the labels of the best picks, or of random frames."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('labels', type=Path, help='a COCO file with the labels of all the footage')
    parser.add_argument('out', type=Path, help='the COCO file to write')
    parser.add_argument('--count', type=int, required=True, help='how many frames are labelled')
    parser.add_argument('--picks', type=Path, help='the --out folder of mmclad select (default: random frames)')
    parser.add_argument('--seed', type=int, default=0, help='of the random frames')
    arguments = parser.parse_args()
    labels = read_json(arguments.labels)
    if arguments.picks:
        images = read_json(arguments.picks / 'annotations.json')['images']
    else:
        images = random.Random(arguments.seed).sample(labels['images'], len(labels['images']))
    kept = labels_of(labels, {Path(image['file_name']).name for image in images[: arguments.count]})
    if len(kept['images']) != arguments.count:
        parser.error(f'{arguments.labels} has labels for {len(kept["images"])} of the {arguments.count} frames')
    write_json(arguments.out, kept)


if __name__ == '__main__':
    main()
