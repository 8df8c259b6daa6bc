"""``mmclad export``."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmclad.cli.flags import add_list
from mmclad.cli.threshold_flag import add_threshold_flag
from mmclad.deploy.shipping import Shipment
from mmclad.errors import InputError, printable
from mmclad.files import portable_path
from mmclad.runs.folder import RunFolder

_SIDES = range(16, 8193)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folder', metavar='RUN', help='a run folder')
    parser.add_argument('--out', required=True, metavar='DIR')
    parser.add_argument(
        '--format',
        dest='file_format',
        type=str.lower,
        choices=('pytorch', 'onnx'),
        default='pytorch',
        help='files for MMDetection or transformers (the default), or one checked graph from pixels to boxes',
    )
    add_threshold_flag(parser, "the thresholds' rule: f1, precision=0.9 or recall=0.8 (default: the gate's)")
    parser.add_argument('--force', action='store_true', help='ship an update that failed its gate or was never judged')
    parser.add_argument(
        '--frame-size', type=_size, metavar='WxH', help="onnx: the camera's size (default: that of the check images)"
    )
    add_list(parser, '--check-data', 'NAME=PATH', 'onnx: labelled images of a domain whose check images the run lacks')
    add_list(parser, '--check-images', 'IMAGES', 'onnx: files or folders of further images to check the graph on')
    parser.add_argument(
        '--int8', nargs='*', metavar='IMAGES', help="onnx: quantise, calibrated on these (default: the run's memory)"
    )
    add_list(parser, '--max-drop', '[CLASS[@SLICE]=]POINTS', 'int8: how far a domain (default: 2) or a class may fall')


def run(folder: str, out: str, file_format: str, thresholds: str | None, force: bool, **onnx_flags: Any) -> None:
    """Write a run's model as files that need no mmclad."""
    if onnx_flags['max_drop'] and onnx_flags['int8'] is None:
        raise InputError('--max-drop limits what int8 may lose, so it needs --int8.')
    given = [name for name, value in onnx_flags.items() if value or (name == 'int8' and value is not None)]
    if given and file_format != 'onnx':
        raise InputError(f'--{given[0].replace("_", "-")} needs --format onnx.')
    shipment = Shipment(RunFolder(folder), out, thresholds, force)
    from mmclad.deploy.export import export  # only now, so that a refusal shows before torch has loaded

    paths = _export_onnx(shipment, **onnx_flags) if file_format == 'onnx' else export(shipment)
    *first, last = map(str, paths)
    print(shipment.clearance.summary)
    print(f'Wrote {", ".join(first)} and {last}')


def _export_onnx(shipment: Shipment, check_data: list[str], **flags: Any) -> list[Path]:
    if not (find_spec('onnx') and find_spec('onnxruntime')):
        raise InputError("--format onnx needs onnx and onnxruntime. In a clone of mmclad, run: pip install '.[onnx]'")
    from mmclad.deploy.onnx.export import OnnxOptions, export_onnx
    from mmclad.deploy.update import named_check_data
    from mmclad.report.verdicts import verdict_text

    named = named_check_data(check_data, shipment.folder)
    supplied = {name: str(portable_path(path).absolute()) for name, path in named.items()}
    exported = export_onnx(shipment, OnnxOptions(check_data=supplied, **flags))
    print('\n'.join(map(printable, _check_lines(exported.description))))
    if exported.int8_verdict:
        calibrated_on = exported.description['int8']['calibrated_on']
        print('int8 against float32, calibrated on {count} images ({source}):'.format(**calibrated_on))
        print(verdict_text(exported.int8_verdict))
    return exported.paths


def _check_lines(description: dict[str, Any]) -> list[str]:
    check = description['check']
    counts = Counter[str]()
    for images in check['images']:
        counts[images['source']] += images['count']
    boxes = f'{check["percent_within_a_pixel"]:.1f}% of {check["confident_boxes"]} confident boxes are within a pixel'
    times = ', '.join(f'{milliseconds} ms in {runtime}' for runtime, milliseconds in check['milliseconds'].items())
    return [
        'The graph takes {width} x {height} pixels, for frames of {frames[width]} x {frames[height]}.'.format(
            **description
        ),
        f'Checked on {" and ".join(f"{count} {source}" for source, count in counts.items())}: {boxes}.',
        *(
            f'mAP50 on {domain}: {both["torch"]:.2f} in torch, {both["onnxruntime"]:.2f} in onnxruntime.'
            for domain, both in check['mAP50'].items()
        ),
        f'Median latency on {check["threads"]} CPU thread(s): {times}.',
    ]


def _size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r'\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*', text)
    if not sides or not all(int(side) in _SIDES for side in sides.groups()):
        raise ArgumentTypeError(f'must be WIDTHxHEIGHT, as in 1280x720, each from {_SIDES[0]} to {_SIDES[-1]}')
    return int(sides[1]), int(sides[2])
