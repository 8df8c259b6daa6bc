"""Runs configs by seeds by a grid. A grid is judged on val, and only each config's winner is tested."""

import ast
import hashlib
import importlib.util
import logging
import re
import shlex
import site
import sys
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from mmclad.detection.first_task import FirstTask
from mmclad.detection.trainer import DetectionTrainer
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, listing
from mmclad.files import check_format, portable_path, read_bytes, read_json, sha256, write_json, writing_to
from mmclad.jobs import open_trainer
from mmclad.runs.folder import RunFolder
from mmclad.studies.candidates import Candidate, Repeat
from mmclad.studies.workers import Job, Workers

logger = logging.getLogger(__name__)
CODE_FORMAT = 1
_LIBRARIES = ('mmclad', 'mmcv', 'mmdet', 'mmengine', 'torch')
_MESSAGE = re.compile(r'^(?:error: (.*(?:\n  .*)*)|([\w.]*(?:Error|Exception): .*|Stopped by \w+))', re.MULTILINE)
_LONGEST_MESSAGE = 300
_POLL_SECONDS = 0.2


class SweepRun:
    """A candidate with one seed and order of tasks, scored on one split."""

    def __init__(self, candidate: Candidate, repeat: Repeat, split: str, root: Path) -> None:
        """Refuses a folder that holds a user's files, or a run of another config, code or labels."""
        self.candidate = candidate
        self.repeat = repeat
        self.split = split
        self.name = (candidate.folder / (f'{split}-{repeat.name}' if candidate.values else repeat.name)).as_posix()
        self.folder = RunFolder(root / self.name)
        self.folder.check_is_ours()
        self.output = self.folder.logs / 'output.log'
        self.failure: str | None = None
        self.first_task: FirstTask | None = None
        experiment = candidate.experiment_for(repeat, split)
        self.modules: list[str] = list(experiment.config.custom_imports.imports)  # the code that its results rest on
        try:
            with open_trainer(experiment, Ranks('none')) as trainer:
                self.modules += [type(method).__module__ for method in trainer.methods]
                if isinstance(trainer, DetectionTrainer):
                    self.first_task = FirstTask.of(experiment, trainer.methods)
        except InputError as error:
            self.fail(str(error))
            return
        if self.folder.has_progress:
            self.folder.check_same_config(trainer.experiment)
            _check_same_code(self.folder, self.modules)
            _check_same_labels(self.folder, experiment.settings.scenario.data_root)

    @property
    def is_finished(self) -> bool:
        """Whether it has results, and they are known to be of its config."""
        return self.failure is None and self.folder.is_finished

    def arguments(self, first_task_from: 'SweepRun | None', imports: Sequence[str]) -> list[str]:
        """The words after ``mmclad`` that train or resume it. ``imports`` are the modules that the user allowed."""
        seed = self.repeat.seed
        words = ['train', self.candidate.config, f'--work-dir={self.folder.path}', f'--seed={seed}', '--resume']
        if first_task_from:
            words += [f'--first-task-from={first_task_from.folder.path}']
            imports = [*imports, *first_task_from.candidate.experiment.config.custom_imports.imports]
        modules = [module for module in dict.fromkeys(imports) if not module.startswith('mmclad.')]
        words += ['--allow-import', *modules] if modules else []
        order = [f'{key}={value!r}' for key, value in self.repeat.options.items()]
        return [*words, '--cfg-options', *self.candidate.options, *order, f'evaluation.split={self.split}']

    def note_end(self, output_start: int) -> None:
        """Find out how its process ended. That wrote to ``output`` from this offset."""
        if self.folder.results in self.folder.path.iterdir():  # over NFS, only a listing is sure to be fresh
            logger.info('Finished %s.', self.name)
            return
        with self.output.open(errors='replace') as file:
            file.seek(output_start)
            messages = _MESSAGE.findall(file.read())
        self.fail(''.join(messages[-1]) if messages else 'It ended with no message, as when memory runs out.')

    def fail(self, message: str) -> None:
        """Mark it as failed, for this call of the sweep."""
        self.failure = ' '.join(message.split())[:_LONGEST_MESSAGE]
        logger.warning('%s failed: %s', self.name, self.failure)


class Scheduler:
    """Starts each run in a process of its own. All that it knows of earlier calls is in the run folders."""

    def __init__(self, workers: Workers, imports: Sequence[str]) -> None:
        self._workers = workers
        self._imports = imports
        self._by_first_task: dict[str, list[SweepRun]] = defaultdict(list)
        self._running: dict[SweepRun, tuple[Job, int, int]] = {}  # with its slot, and where its output starts

    def train(self, runs: Sequence[SweepRun]) -> None:
        """Bring each run to its end or to a failure. If this is stopped, the runs save and stop too."""
        for run in runs:
            if run.first_task:
                self._by_first_task[run.first_task.key].append(run)
        waiting = [run for run in runs if not run.failure and not run.is_finished]
        # Seed by seed, so that a stopped sweep has whole rounds. Those whose first task serves all go first.
        waiting.sort(key=lambda run: (run.repeat.seed, bool(run.first_task and run.first_task.changed_model)))
        if not waiting:
            return
        slots = self._workers.slots(len(waiting))
        logger.info('%d of %d runs to train, up to %d at a time.', len(waiting), len(runs), len(slots))
        try:
            while waiting or self._running:
                for slot in sorted(set(range(len(slots))) - {slot for _, slot, _ in self._running.values()}):
                    if ready := next(filter(self._can_start, waiting), None):
                        waiting.remove(ready)
                        self._start(ready, slot, slots[slot])
                time.sleep(_POLL_SECONDS)
                for run, (job, _, output_start) in list(self._running.items()):
                    if job.done():
                        del self._running[run]
                        run.note_end(output_start)
        finally:
            self._workers.stop([job for job, _, _ in self._running.values()])

    def _sources(self, run: SweepRun) -> list[SweepRun]:
        """The other runs whose first task this one could start from."""
        if not (ours := run.first_task):
            return []
        others = [other for other in self._by_first_task[ours.key] if other is not run]
        return [other for other in others if other.first_task and other.first_task.serves(ours)]

    def _ready_source(self, run: SweepRun) -> SweepRun | None:
        return next((other for other in self._sources(run) if other.folder.task_model(0).is_file()), None)

    def _can_start(self, run: SweepRun) -> bool:
        """A run waits while another trains its first task. If that one fails, it trains the task itself."""
        is_under_way = any(other in self._running for other in self._sources(run))
        return not is_under_way or self._ready_source(run) is not None or run.folder.has_progress

    def _start(self, run: SweepRun, slot: int, variables: dict[str, str]) -> None:
        arguments = run.arguments(self._ready_source(run), self._imports)
        with writing_to(run.output, '--work-dir'):
            run.output.parent.mkdir(parents=True, exist_ok=True)
            if not run.folder.has_progress:
                _record_code(run.folder, run.modules)
            with run.output.open('a', encoding='utf-8', errors='backslashreplace') as file:
                print('$ mmclad', shlex.join(arguments), file=file)
                output_start = file.tell()
        logger.info('Starting %s.', run.name)
        self._running[run] = self._workers.start(arguments, run.output, variables), slot, output_start


Repeats = list[SweepRun]  # the runs of one candidate on one split


@dataclass
class Study:
    """What a sweep finds out about one config."""

    candidates: list[Candidate]
    tuning: list[Repeats]  # on val; empty where there is nothing to choose
    final: Repeats  # empty until a candidate has won
    judged_by: str


def run_sweep(
    configs: Sequence[list[Candidate]], root: Path, scheduler: Scheduler, judge_by: str | None
) -> list[Study]:
    """Train all that is not finished. Each config is given as its candidates."""

    def runs(candidate: Candidate, split: str | None = None) -> Repeats:
        return [SweepRun(candidate, repeat, split or _split(candidate), root) for repeat in candidate.repeats]

    studies = []
    for candidates in configs:
        tuning = [runs(candidate, 'val') for candidate in candidates] if len(candidates) > 1 else []
        final = [] if tuning else runs(candidates[0])
        studies.append(Study(candidates, tuning, final, _judged_by(candidates[0], judge_by)))
    scheduler.train([run for study in studies for group in (*study.tuning, study.final) for run in group])

    again = []
    for study in studies:
        if winner := _winner(study):
            is_tested = _split(winner[0].candidate) == 'test'
            study.final = runs(winner[0].candidate) if is_tested else winner
            again += study.final if is_tested else []
    scheduler.train(again)
    return studies


def failed_runs(studies: Sequence[Study]) -> list[SweepRun]:
    """The runs that did not finish."""
    return [run for study in studies for group in (*study.tuning, study.final) for run in group if run.failure]


def _split(candidate: Candidate) -> str:
    return candidate.experiment.settings.evaluation.split


def _judged_by(candidate: Candidate, asked: str | None) -> str:
    """The figure that was asked for if the track has it, and otherwise the benchmark's score."""
    figures = ('amca', 'average') if candidate.experiment.settings.stream else ('average', 'anytime')
    return asked if asked in figures else figures[0]


def _winner(study: Study) -> Repeats | None:
    """The best mean over the repeats, and of equals the first. A candidate that failed in any of them cannot win."""
    whole = [group for group in study.tuning if all(run.is_finished for run in group)]
    return max(
        whole,
        key=lambda group: mean(run.folder.read_results()['summary'][study.judged_by] for run in group),
        default=None,
    )


def _check_same_labels(folder: RunFolder, data_root: str) -> None:
    """Refuse a run whose JSON label files have changed. Files that are gone are no reason to."""
    for name, digest in folder.read_record().annotation_hashes.items():
        file = portable_path(data_root) / portable_path(name)
        if file.suffix.lower() == '.json' and file.is_file() and sha256(file) != digest:
            raise InputError(
                f'{file} has changed since {folder.path} was trained. Restore it, or choose another --work-dir.'
            )


def _check_same_code(folder: RunFolder, modules: Iterable[str]) -> None:
    """Refuse a run that was trained with other code. A run without a record is taken to be of the present code."""
    if not folder.code.is_file():
        _record_code(folder, modules)
        return
    content = read_json(folder.code)
    check_format(content, CODE_FORMAT, folder.code)
    then = content['modules']
    now = _code_hashes(modules)
    if changed := sorted(name for name in then | now if then.get(name) != now.get(name)):
        raise InputError(
            f'The code of {listing(changed)} has changed since {folder.path} was trained. Delete that folder to train '
            f'it again, or choose another --work-dir. If the change cannot alter a result, delete {folder.code}.'
        )


def _record_code(folder: RunFolder, modules: Iterable[str]) -> None:
    """Store the hashes of the code that a run is about to be trained with."""
    write_json(folder.code, dict(format=CODE_FORMAT, modules=_code_hashes(modules)), indent=1)


def _code_hashes(modules: Iterable[str]) -> dict[str, str]:
    """A hash of each module, and of the user's modules that those import. Comments and layout do not count."""
    waiting = [name for name in modules if name.partition('.')[0] not in _LIBRARIES]
    named = {name.partition('.')[0] for name in waiting}
    hashes: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if name in hashes or not (file := _source_of(name)):
            continue
        package = name.partition('.')[0]
        if package not in named and (package in _LIBRARIES or _is_installed(file)):
            continue
        try:
            tree = ast.parse(read_bytes(file))
        except SyntaxError:  # only a module that is never imported can be so
            continue
        hashes[name] = hashlib.sha256(ascii(ast.unparse(tree)).encode()).hexdigest()
        parent = name.rpartition('.')[0]
        waiting += [parent, *_imports(tree, name if file.stem == '__init__' else parent)]
    return hashes


def _source_of(name: str) -> Path | None:
    """A module's file, found without importing anything."""
    package, *parts = name.split('.')
    if not package or package in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return None
    if spec is None:
        return None
    places = [Path(folder, *parts) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / '__init__.py', place.with_suffix('.py'))]
    candidates = files if parts else [Path(spec.origin or '')]
    return next((file for file in candidates if file.suffix == '.py' and file.is_file()), None)


def _is_installed(file: Path) -> bool:
    folders = (sysconfig.get_path('purelib'), *site.getsitepackages(), site.getusersitepackages())
    return any(file.is_relative_to(folder) for folder in folders)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The names that may be modules, also of imports inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name('.' * node.level + (node.module or ''), package)
                yield from (module, *(f'{module}.{alias.name}' for alias in node.names))
