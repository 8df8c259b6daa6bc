"""The flags that several commands share. Each is parsed into the value of the API's keyword of the same name."""

import json
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from mmclad.errors import InputError

CONFIG_HELP = 'a config file, or the name of a packaged one such as bdd_mini/finetune'
MODEL_HELP = 'a run, an export, an ONNX file, hf://owner/name, mmdet://config-name or a folder saved by transformers'
FOOTAGE_HELP = 'image files, videos (MP4, MOV, MKV, WebM, AVI), or folders of them'
DROP_FORM = '[CLASS[@SLICE]=]POINTS'

# Makes a flag's value of all its words. It is given the flag too, for messages.
Parse = Callable[[Sequence[str], str], Any]


class _Words(Action):
    """Takes several words, may be repeated, and keeps what ``parse`` makes of them all."""

    def __init__(self, *args: Any, parse: Parse, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._parse = parse
        self._words: list[str] = []

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None) -> None:
        self._words += values
        setattr(namespace, self.dest, self._parse(self._words, self.option_strings[0]))


def add_list(parser: ArgumentParser, flag: str, form: str, summary: str) -> None:
    """A flag that takes several values, and may be repeated."""
    parser.add_argument(flag, nargs='+', action='extend', default=[], metavar=form, help=summary)


def add_parsed(parser: ArgumentParser, flag: str, form: str, summary: str, parse: Parse) -> None:
    """As ``add_list``, for a flag whose words make one value."""
    parser.add_argument(flag, nargs='+', action=_Words, parse=parse, metavar=form, help=summary)


def add_config_flags(parser: ArgumentParser) -> None:
    """The flags that change a config."""
    parser.add_argument('--data-root', help="the folder that the scenario's paths start from")
    add_parsed(parser, '--cfg-options', 'KEY=VALUE', 'change config keys, as in train_cfg.max_epochs=[12,6]', options)


def add_training_flags(parser: ArgumentParser) -> None:
    """The flags of every command that trains."""
    parser.add_argument('--resume', action='store_true', help='go on from the newest checkpoint, if there is one')
    parser.add_argument('--seed', type=int, help='the seed of every random choice (default: 0)')
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--limit', type=positive_int, metavar='N', help='a trial: one pass over the first N samples of each split'
    )
    add_no_images(parser)
    add_launcher(parser)


def add_data_flags(parser: ArgumentParser, required: bool = False) -> None:
    """The flags that name a user's labels."""
    parser.add_argument(
        '--data',
        required=required,
        metavar='PATH',
        help='a file or folder of COCO, BDD100K, YOLO, Pascal VOC, KITTI, MOT, CVAT or Label Studio labels',
    )
    parser.add_argument(
        '--val-data', metavar='PATH', help='held-out footage (default: its val split, or a fifth of it)'
    )
    add_reading_flags(parser)


def add_reading_flags(parser: ArgumentParser) -> None:
    """The flags that say how a user's labels are read."""
    parser.add_argument('--images', metavar='DIR', help='where the images or the video are, if not with the labels')
    add_parsed(parser, '--map', 'OLD=NEW', 'rename a class; OLD= drops it, and OLD=ignore ignores its boxes', _renames)
    empty = parser.add_mutually_exclusive_group()
    empty.add_argument('--drop-empty', action='store_true', help='images without boxes are unlabelled: leave them out')
    empty.add_argument('--keep-empty', action='store_true', help='images without boxes show no objects: use them')
    add_reviewed(parser)


def add_limit_flags(parser: ArgumentParser) -> None:
    """The flags that say how the gate judges."""
    add_parsed(
        parser, '--max-drop', DROP_FORM, 'how far a domain (default: 2), a class (10) or a slice may fall', drops
    )
    for measure in ('precision', 'recall'):
        summary = f"the same for {measure} at the old model's thresholds (default: none)"
        add_parsed(parser, f'--max-{measure}-drop', DROP_FORM, summary, drops)
    add_thresholds(parser, 'the rule for the thresholds: f1 (the default), precision=0.9 or recall=0.8')


def add_thresholds(parser: ArgumentParser, summary: str) -> None:
    """The flag whose value is a rule for each class's threshold."""
    parser.add_argument('--thresholds', nargs='?', const='f1', metavar='RULE', help=summary)


def add_min_score(parser: ArgumentParser, summary: str) -> None:
    """The flag that stands in for all classes' thresholds."""
    parser.add_argument('--min-score', type=float, help=f"{summary} (default: the model's threshold for each class)")


def add_every(parser: ArgumentParser, default: str = 'all') -> None:
    """The flag that thins videos."""
    summary = f'take one frame of a video in so many seconds (default: {default})'
    parser.add_argument('--every', type=float, metavar='SECONDS', help=summary)


def add_teacher(parser: ArgumentParser, summary: str) -> None:
    """The flag that names the models which label."""
    add_list(parser, '--teacher', 'MODEL', f'{summary}: {MODEL_HELP}, also of an open-vocabulary detector')


def add_no_images(parser: ArgumentParser) -> None:
    """The flag for footage that may not be kept."""
    parser.add_argument('--no-images', action='store_true', help='store no image in the run folder')


def add_reviewed(parser: ArgumentParser) -> None:
    """The flag for labels that began as predictions."""
    parser.add_argument(
        '--reviewed', action='store_true', help='take boxes that have a score as labels, since a person checked them'
    )


def add_launcher(parser: ArgumentParser) -> None:
    """The flag for jobs of several processes."""
    parser.add_argument(
        '--launcher',
        choices=('none', 'pytorch', 'slurm'),
        help='what started the processes (default: torchrun, if it did)',
    )


def add_allow_import(parser: ArgumentParser) -> None:
    """The flag that consents to a run's imports."""
    add_list(parser, '--allow-import', 'MODULE', 'import Python modules that the run needs')


def add_json(parser: ArgumentParser) -> None:
    """The flag for output that programs read."""
    parser.add_argument('--json', dest='as_json', action='store_true', help='print JSON alone')


def print_json(content: Any) -> None:
    """Print what ``--json`` asks for."""
    print(json.dumps(content, allow_nan=False))


def positive_int(text: str) -> int:
    """An argument type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f'must be a whole number from 1, not "{text}"')
    return int(text)


def size(text: str) -> tuple[int, int]:
    """An argument type for a width and a height."""
    if not (sides := re.fullmatch(r'\s*([0-9]{1,9})\s*[xX\u00d7]\s*([0-9]{1,9})\s*', text)):
        raise ArgumentTypeError(f'must be WIDTHxHEIGHT, as in 1280x720, not "{text}"')
    return int(sides[1]), int(sides[2])


def options(words: Sequence[str], flag: str) -> dict[str, Any]:
    """Dotted keys with their values."""
    from mmclad.config.options import parse_options  # only now, so that commands without a config start sooner

    return parse_options(words)


def paths_by_domain(words: Sequence[str], flag: str) -> str | dict[str, str]:
    """A path for each domain, or the one path that has no name."""
    return words[0] if len(words) == 1 and '=' not in words[0] else _pairs(words, flag, 'NAME=PATH')


def drops(words: Sequence[str], flag: str) -> dict[str, float]:
    """The points of each target, from words such as ``1.5``, ``person=0.5`` and ``person@small=1``."""
    from mmclad.gate.limits import points_by_target  # only now, so that other commands start sooner

    return points_by_target(words, flag)


def _renames(words: Sequence[str], flag: str) -> dict[str, str]:
    return _pairs(words, flag, 'OLD=NEW')


def _pairs(words: Sequence[str], flag: str, form: str) -> dict[str, str]:
    for word in words:
        if not word.partition('=')[0].strip() or '=' not in word:
            raise InputError(f'{flag} takes {form}, and got "{word}".')
    return {key.strip(): value.strip() for key, _, value in (word.partition('=') for word in words)}
