"""The flags that name a user's labels."""

from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from mmclad.cli.flags import add_list, add_reviewed
from mmclad.deploy.data_flags import DataFlags


def add_data_flags(parser: ArgumentParser, required: bool = True) -> None:
    """Declare the flags that name a user's labels."""
    parser.add_argument(
        '--data',
        required=required,
        metavar='PATH',
        help='a file or folder of COCO, BDD100K, YOLO, Pascal VOC, KITTI, MOT, CVAT or Label Studio labels',
    )
    parser.add_argument(
        '--val-data', metavar='PATH', help='held-out footage (default: its val split, or a fifth of it)'
    )
    parser.add_argument('--images', metavar='DIR', help='where the images or the video are, if not with the labels')
    add_list(parser, '--map', 'OLD=NEW', 'rename a class; OLD= drops it, and OLD=ignore ignores its boxes', 'class_map')
    empty = parser.add_mutually_exclusive_group()
    empty.add_argument('--drop-empty', action='store_true', help='images without boxes are unlabelled: leave them out')
    empty.add_argument('--keep-empty', action='store_true', help='images without boxes show no objects: use them')
    add_reviewed(parser)


def take_data_flags(flags: dict[str, Any]) -> DataFlags:
    """Take the flags that describe a user's labels out of the others."""
    return DataFlags(**{field.name: flags.pop(field.name) for field in fields(DataFlags)})
