"""The ``mmclad`` command: parses arguments, and turns errors into one message and an exit status."""

import io
import logging
import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FrameType
from typing import Any

from mmclad import __version__
from mmclad.compat import OPENCV_ADVICE, lacks_desktop_library
from mmclad.engine.cores import Launch
from mmclad.errors import (
    InputError,
    MmcladError,
    StoppedBySignal,
    as_input_error,
    full_disk,
    printable,
    reporting_full_disk,
)
from mmclad.files.scratch import command_scope
from mmclad.logs import messages_to
from mmclad.signals import handling_signals

# Each command's module here, which has its `declare_<command>` and `run_<command>`, and its summary.
COMMANDS = {
    'demo': ('demo', 'compare fine-tuning with a continual method on generated scenes; needs no data'),
    'train': ('training', "train a config's tasks in turn, or fine-tune public weights on your labels"),
    'import': ('training', 'make a run of an ordinary MMDetection model, with a sample of its old data'),
    'select': ('models', 'pick the frames of some footage that are worth labelling, and say whether it is new'),
    'label': ('models', 'have stronger models label some footage, and say how good those labels are'),
    'update': ('training', 'teach a finished run one more domain, and check what it kept'),
    'gate': ('models', 'judge a new model against an old one, or an update again'),
    'diff': ('models', 'ask a person about where two models disagree, to judge them without labels'),
    'export': ('models', "write a run's model as files that need no mmclad"),
    'predict': ('models', 'find objects with any model, as JSON and drawn'),
    'test': ('models', 'score any model on labels, or a run again'),
    'inspect': ('scores', 'show the images and boxes of each task, from the annotations alone'),
    'score': ('scores', 'score COCO-format predictions from any tool'),
    'compare': ('scores', 'the difference between two runs, with a paired bootstrap interval over images'),
    'report': ('scores', 'one HTML page for one run, or for several side by side'),
    'sweep': ('training', 'run configs by seeds by a grid, and make their tables'),
    'prepare': ('scores', 'cut a BDD100K sample from the official download'),
    'doctor': ('doctor', 'show versions, devices and the ops back end, and what to fix'),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. It works on any thread, but handles signals on the main one only."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != 'backslashreplace':
        with suppress(OSError):
            sys.stdout.reconfigure(errors='backslashreplace')  # names need not fit the locale
    try:
        with (
            handling_signals([signal.SIGHUP, signal.SIGTERM], _exit_at_once),
            reporting_full_disk(),
            _quiet_writer_threads(),
            command_scope(),
        ):
            arguments = vars(_parse(sys.argv[1:] if argv is None else argv))
            launcher = 'none' if arguments['command'] == 'sweep' else arguments.get('launcher')  # which refuses any
            with messages_to(_terminal(launcher), logging.INFO):
                status = _run(arguments)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        error: MmcladError = StoppedBySignal(signal.SIGINT, 'Stopped by SIGINT.')
    except ImportError as missing:
        if not lacks_desktop_library(missing):
            raise
        error = InputError(f'{missing}. {OPENCV_ADVICE}')
    except BrokenPipeError:
        _flush_or_drop_output()
        return 128 + signal.SIGPIPE
    except MmcladError as known:
        error = known
    _flush_or_drop_output()
    if not error.is_echo:
        with suppress(OSError):  # the terminal may be gone, or the log's disk full
            print(error if isinstance(error, StoppedBySignal) else f'error: {_lines(str(error))}', file=sys.stderr)
    return error.exit_status


def run_command(argv: Sequence[str]) -> int:
    """Run a command, and leave its errors and messages to the caller."""
    return _run(vars(_parse(argv)))


def _run(arguments: dict[str, Any]) -> int:
    command = arguments.pop('command')
    for module in arguments.get('allow_import', ()):
        with as_input_error(f'--allow-import {module}'):
            import_module(module)
    if command != 'sweep':  # which hands them on to its runs
        arguments.pop('allow_import', None)
    return _function('run', command)(**arguments) or 0


def _parse(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser('mmclad', description='Teach a detector one domain after another, and see what it kept.')
    parser.add_argument('--version', action='version', version=f'mmclad {__version__}')
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')
    for name, (_, summary) in COMMANDS.items():
        # An abbreviation that works today would break when a later flag starts the same way.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # the other commands are not imported, so that each starts quickly
            _function('declare', name)(command)
    return parser.parse_args(argv)


def _function(verb: str, command: str) -> Any:
    return getattr(import_module(f'mmclad.cli.{COMMANDS[command][0]}'), f'{verb}_{command}')


def _flush_or_drop_output() -> None:
    """Python would complain on exit of what it cannot write."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _quiet_writer_threads() -> Iterator[None]:
    """TensorBoard writes on a thread of its own, which would print a traceback. Our next write reports the disk."""
    earlier = threading.excepthook
    threading.excepthook = lambda failure: None if full_disk(failure.exc_value) else earlier(failure)
    try:
        yield
    finally:
        threading.excepthook = earlier


def _lines(message: str) -> str:
    return '\n'.join(map(printable, message.splitlines()))


class _AboveTheBar(logging.Handler):
    """Prints a message without breaking the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # only now, so that a command without messages starts sooner

        tqdm.write(
            ('warning: ' if record.levelno >= logging.WARNING else '') + printable(record.getMessage()), sys.stderr
        )


def _terminal(launcher: str | None) -> logging.Handler:
    """Notes and warnings go to the terminal from the first rank alone."""
    return _AboveTheBar(logging.INFO) if Launch.of(launcher).is_main else logging.NullHandler()


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    """Until training starts there is nothing to save."""
    sys.exit(128 + number)
