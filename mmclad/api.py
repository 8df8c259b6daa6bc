"""Each command as a function. Keywords are the flags' names, and results have the JSON's keys as attributes.

A mistake raises ``InputError``. A failed gate is a result, and only using that run raises ``GateFailed``.
Each function imports its job when it is called, so that torch is loaded only if a model has to run.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack

from mmclad.boxes import Boxes, Detector
from mmclad.config.names import INTERPOLATIONS, Interpolation
from mmclad.errors import GateFailed, InputError, MmcladError, listing, reporting_full_disk
from mmclad.files import portable_path
from mmclad.files.scratch import command_scope
from mmclad.results import (
    Diff,
    Differences,
    Export,
    Gate,
    Inspection,
    Labelling,
    Predictions,
    Report,
    Results,
    Scores,
    Selection,
)

if TYPE_CHECKING:
    from mmclad.deploy.gating import GateOptions
    from mmclad.deploy.labels import Labels
    from mmclad.deploy.run import Box, Run
    from mmclad.studies.bdd_samples import Cut

__all__ = [
    'Box',
    'Boxes',
    'Detector',
    'GateFailed',
    'InputError',
    'MmcladError',
    'Run',
    'compare',
    'diff',
    'export',
    'gate',
    'import_',
    'inspect',
    'label',
    'load_model',
    'load_run',
    'predict',
    'prepare',
    'report',
    'score',
    'select',
    'sweep',
    'test',
    'train',
    'update',
]

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]
Model = AnyPath | Detector
Models = Model | Iterable[Model]
# A path for each domain. The name may be left out where there is one domain.
ByDomain = AnyPath | Mapping[str, AnyPath]
# The points that each domain may fall, or those of several targets: '', 'person' or 'person@small'.
Drop = float | Mapping[str, float]
Options = Mapping[str, Any]  # dotted config keys

_SIDES = range(16, 8193)
_Parameters = ParamSpec('_Parameters')
_Result = TypeVar('_Result')


class Reading(TypedDict, total=False):
    """The keywords that say how a user's labels are read."""

    images: AnyPath | None  # where the images or the video are, if not with the labels
    map: Mapping[str, str | None] | None  # renames classes. None drops one, and 'ignore' ignores its boxes
    drop_empty: bool  # images without boxes are unlabelled
    keep_empty: bool  # images without boxes show no objects
    reviewed: bool  # boxes with a score are labels, since a person checked them


def __getattr__(name: str) -> Any:
    if name not in ('Box', 'Run'):
        raise AttributeError(f'mmclad.api has no "{name}"')
    return getattr(import_module('mmclad.deploy.run'), name)


def _job(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """What a job unpacks or decodes is gone when it returns, and a full disk is one plain error."""

    @wraps(function)
    def run(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        with reporting_full_disk(), command_scope():
            return function(*args, **keywords)

    return run


def load_run(path: AnyPath) -> 'Run':
    """Open a finished run."""
    from mmclad.deploy.run import Run

    return Run(path)


def load_model(model: Model) -> Detector:
    """The detector that a ``MODEL`` names: a run, public weights, or an export. It gives ``Boxes``."""
    from mmclad.deploy.run import open_model

    return open_model(model)


@_job
def train(
    config: AnyPath,
    *,
    data: AnyPath | None = None,
    val_data: AnyPath | None = None,
    name: str | None = None,
    class_graph: AnyPath | None = None,
    data_root: AnyPath | None = None,
    work_dir: AnyPath | None = None,
    size: Sequence[int] | None = None,
    first_task_from: AnyPath | None = None,
    resume: bool = False,
    seed: int | None = None,
    amp: bool = False,
    limit: int | None = None,
    no_images: bool = False,
    launcher: str | None = None,
    cfg_options: Options | None = None,
    options: Options | None = None,
    **reading: Unpack[Reading],
) -> 'Run':
    """Train the tasks of a config in turn, or fine-tune public weights on ``data``. ``options`` is ``cfg_options``."""
    from mmclad.config.experiment import load_experiment, set_input_size
    from mmclad.deploy.run import is_public

    source = os.fspath(config)
    labels = _labels(data, 'base' if name is None else name, val_data, data_root, reading)
    keys = _config_keys({**(options or {}), **(cfg_options or {})}, work_dir, seed, amp, limit, no_images)
    keys |= _given(first_task_from=_text(first_task_from))
    sides = _size(size, '--size', least=32)
    if labels.data is not None:
        from mmclad.deploy.fine_tuning import Machine, fine_tuning_experiment

        graph = _path(class_graph) if class_graph else None
        experiment = fine_tuning_experiment(source, labels, graph, keys, Machine.here(launcher), resume, sides)
    elif is_public(source):
        raise InputError(f'{source} is a model, so give the labels to train it on with --data.')
    elif class_graph or name or val_data or labels.describes_labels:
        raise InputError('A config names its data itself. The data flags and --class-graph need a MODEL and --data.')
    else:
        experiment = load_experiment(source, keys | _root_key(data_root))
        if sides:
            set_input_size(experiment.config, sides)
    from mmclad import jobs

    jobs.train(experiment, launcher, resume)
    return load_run(experiment.settings.work_dir)


@_job
def import_(
    config: AnyPath,
    checkpoint: AnyPath,
    *,
    data: AnyPath,
    work_dir: AnyPath,
    name: str = 'base',
    val_data: AnyPath | None = None,
    class_order: Literal['config', 'annotations'] | None = None,
    data_root: AnyPath | None = None,
    no_images: bool = False,
    cfg_options: Options | None = None,
    **reading: Unpack[Reading],
) -> 'Run':
    """Make a run of an ordinary MMDetection model, with a sample of its old data."""
    from mmclad import jobs
    from mmclad.deploy.importing import import_experiment

    _check_choice(class_order, '--class-order', 'config', 'annotations')
    labels = _labels(data, name, val_data, data_root, reading)
    keys = _config_keys(cfg_options, work_dir, no_images=no_images)
    jobs.train(import_experiment(_path(config), _path(checkpoint), labels, class_order, keys), 'none')
    return load_run(work_dir)


@_job
def update(
    run: AnyPath,
    *,
    name: str,
    work_dir: AnyPath,
    data: AnyPath | None = None,
    val_data: AnyPath | None = None,
    unlabelled: Paths = (),
    teacher: Models = (),
    every: float | None = None,
    add_classes: bool | str | Sequence[str] | None = None,
    max_drop: Drop | None = None,
    max_precision_drop: Drop | None = None,
    max_recall_drop: Drop | None = None,
    thresholds: str | None = None,
    check_data: ByDomain | None = None,
    force: bool = False,
    data_root: AnyPath | None = None,
    resume: bool = False,
    seed: int | None = None,
    amp: bool = False,
    limit: int | None = None,
    no_images: bool = False,
    launcher: str | None = None,
    cfg_options: Options | None = None,
    **reading: Unpack[Reading],
) -> 'Run':
    """Teach a finished run one more domain, or public weights more classes. The ``gate`` says what was kept."""
    from mmclad.deploy.gating import run_update
    from mmclad.deploy.run import is_public
    from mmclad.deploy.update import update_experiment

    footage = _texts(unlabelled)
    seconds = _every(every)
    teachers = _models(teacher)
    names = [os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__ for model in teachers]
    labels = _labels(data, name, val_data, data_root, reading).with_corrections(footage)
    keys = _config_keys(cfg_options, work_dir, seed, amp, limit, no_images)
    added = [] if add_classes is True else (None if add_classes in (None, False) else _texts(add_classes))
    options = _gate_options(max_drop, max_precision_drop, max_recall_drop, thresholds, force)
    with ExitStack() as stack:
        if is_public(source := os.fspath(run)):
            if added is None or not data or teachers:
                raise InputError(
                    f'{source} is no run, so it takes --data with --add-classes, and no --teacher. To fine-tune it on '
                    'your classes alone, use mmclad train.'
                )
            from mmclad.deploy.public_parent import PublicParent

            public = PublicParent(source, labels, _by_domain(check_data, ['base'], '--check-data'), footage)
            parent = stack.enter_context(public.as_run(added, seconds, keys, launcher, resume))
            experiment = update_experiment(parent, public.data, public.check_data, added, keys, launcher=launcher)
        else:
            parent = load_run(run)
            parent.check_is_detection()
            supplied = _by_domain(check_data, parent.domains, '--check-data')
            experiment = update_experiment(parent, labels, supplied, added, keys, footage, seconds, launcher, names)
        run_update(parent, experiment, options, launcher, resume, teachers)
    return load_run(work_dir)


@_job
def label(
    model: Model,
    footage: Paths = (),
    *,
    out: AnyPath,
    teacher: Models = (),
    classes: str | Sequence[str] = (),
    every: float | None = None,
    data: AnyPath | None = None,
    check_data: ByDomain | None = None,
    class_graph: AnyPath | None = None,
    launcher: str | None = None,
    **reading: Unpack[Reading],
) -> Labelling:
    """Have teachers label footage with a model's classes, or fill in the classes that the labels of ``data`` lack."""
    paths = list(map(portable_path, _texts(footage)))
    seconds = _every(every)
    labels = _labels(data, 'data', None, None, reading)
    checks = [replace(labels, data=path) for path in _by_domain(check_data, ['check'], '--check-data').values()]
    if not paths and not data:
        raise InputError('Give footage to label, or labels to complete with --data.')
    from mmclad.deploy.label import label
    from mmclad.deploy.label_requests import request_of
    from mmclad.deploy.run import place_for_output
    from mmclad.engine.distributed import Ranks

    graph = _path(class_graph) if class_graph else None
    request = request_of(model, _models(teacher), _texts(classes), paths, seconds, labels, checks, graph)
    for opened in (request.student, *request.teachers):
        place = place_for_output(opened, out)
    with Ranks(launcher) as ranks:
        return label(request, place, ranks)


@_job
def gate(
    old: Model,
    new: Model | None = None,
    *,
    data: ByDomain | None = None,
    max_drop: Drop | None = None,
    max_precision_drop: Drop | None = None,
    max_recall_drop: Drop | None = None,
    min_gain: Drop | None = None,
    thresholds: str | None = None,
    limits: AnyPath | None = None,
    answers: AnyPath | None = None,
    out: AnyPath | None = None,
    **reading: Unpack[Reading],
) -> Gate:
    """Judge a new model against an old one, on each domain's labels or by the ``answers`` to a ``diff``.

    An update is judged again, and keeps that verdict, if it is given alone, or after its parent with no ``data``.
    """
    from mmclad.deploy.gating import is_built_on, judge_again, parent_of
    from mmclad.deploy.pairs import judge_pair, open_judged
    from mmclad.deploy.run import Run, place_for_output
    from mmclad.report.verdict_files import VerdictFiles

    after = open_judged(old if new is None else new)
    before = parent_of(after) if new is None else open_judged(old)
    options = _gate_options(max_drop, max_precision_drop, max_recall_drop, thresholds)
    options = replace(options, min_gain=_drops(min_gain), answers=_path(answers) if answers else None)
    options = options.over_file(_path(limits)) if limits else options
    files = VerdictFiles(place_for_output(before, place_for_output(after, out))) if out else None

    def labels_by_domain(usual_name: str) -> dict[str, 'Labels']:
        paths = _by_domain(data, [usual_name], '--data')
        return {name: _labels(path, name, None, None, reading) for name, path in paths.items()}

    if new is None or (not data and is_built_on(after, before)):
        update = Run(after.name)  # not the caller's object, whose files are about to change
        judged = judge_again(update, Run(before.name), options, labels_by_domain(update.results.rows[-1]))
    else:
        judged = judge_pair(before, after, options, labels_by_domain('data'))
    if files:
        files.write(judged, before.name, after.name)
    return judged.verdict.as_json()


@_job
def diff(
    old: Model,
    new: Model,
    footage: Paths,
    *,
    out: AnyPath,
    questions: int = 100,
    every: float | None = None,
    min_score: float | None = None,
    seed: int = 0,
) -> Diff:
    """Find where two models disagree on footage without labels, and write a page that asks a person about a sample."""
    from mmclad.datasets.footage import Footage
    from mmclad.deploy.diff import diff
    from mmclad.deploy.run import open_model, place_for_output

    before = open_model(old)
    after = open_model(new)
    place = place_for_output(before, place_for_output(after, out))
    stills = Footage(map(portable_path, _texts(footage)), _every(every))
    return diff(before, after, stills, _count(questions, '--questions'), place, _score(min_score), abs(seed))


@_job
def select(
    model: Model,
    footage: Paths,
    *,
    count: int,
    out: AnyPath,
    every: float | None = None,
    min_score: float | None = None,
    check_data: ByDomain | None = None,
) -> Selection:
    """Pick the frames that are worth labelling, write them with pre-labels, and say whether the footage is new."""
    from mmclad.datasets.footage import Footage
    from mmclad.deploy.run import Run, open_model, place_for_output
    from mmclad.deploy.select import select

    opened = open_model(model)
    place = place_for_output(opened, out)
    domains = opened.results.columns if isinstance(opened, Run) else ['known']
    supplied = _by_domain(check_data, domains, '--check-data')
    stills = Footage(map(portable_path, _texts(footage)), _every(every))
    return select(opened, stills, _count(count, '--count'), place, _score(min_score), supplied)


@_job
def predict(
    model: Model,
    footage: Paths,
    *,
    out: AnyPath,
    every: float | None = None,
    min_score: float | None = None,
    thresholds: str | None = None,
    no_pictures: bool = False,
) -> Predictions:
    """Find objects in images and video, and write them as COCO JSON and as pictures."""
    from mmclad.deploy.predict import predict
    from mmclad.deploy.run import open_model, place_for_output

    opened = open_model(model)
    paths = list(map(portable_path, _texts(footage)))
    place = place_for_output(opened, out)
    return predict(opened, paths, place, _every(every), _score(min_score), thresholds, has_pictures=not no_pictures)


@_job
def test(
    model: Model,
    *,
    data: AnyPath | None = None,
    val_data: AnyPath | None = None,
    split: Literal['val', 'test'] | None = None,
    by: str | Sequence[str] = (),
    data_root: AnyPath | None = None,
    launcher: str | None = None,
    cfg_options: Options | None = None,
    **reading: Unpack[Reading],
) -> Results:
    """Score any model on labels, or a run again on its held-out images. ``by`` adds slices, as in 'size,weather'."""
    from mmclad.deploy.run import Run, open_model
    from mmclad.deploy.testing import score_model, score_stream

    _check_choice(split, '--split', 'val', 'test')
    labels = _labels(data, 'data', val_data, data_root, reading)
    has_labels = data is not None or val_data is not None
    if labels.describes_labels and not has_labels:
        raise InputError(
            '--images, --map, --drop-empty, --keep-empty and --reviewed describe labels, so they need --data.'
        )
    opened = open_model(model)
    if isinstance(opened, Run):
        keys = dict(cfg_options or {}) | _root_key(data_root) | _given(**{'evaluation.split': split})
        if not (opened.is_detection or has_labels or by):
            return score_stream(opened, keys, launcher)
        opened = Run(opened.path, keys) if keys else opened
    elif cfg_options:
        raise InputError(f"--cfg-options change a run's config, and {opened.name} is no run.")
    return score_model(opened, labels, split, _texts(by), launcher)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it from a module that imports it


@_job
def export(
    run: AnyPath,
    *,
    out: AnyPath,
    format: Literal['pytorch', 'onnx'] = 'pytorch',
    thresholds: str | None = None,
    force: bool = False,
    frame_size: Sequence[int] | None = None,
    check_data: ByDomain | None = None,
    check_images: Paths = (),
    int8: bool | Paths | None = None,
    max_drop: Drop | None = None,
) -> Export:
    """Write a run's model as files that need no mmclad. ``int8`` is True, or the images to calibrate on."""
    from mmclad.deploy.export import Shipment, export_pytorch

    _check_choice(format, '--format', 'pytorch', 'onnx')
    calibration = [] if int8 is True else (None if int8 in (None, False) else _texts(int8))
    if _drops(max_drop) and calibration is None:
        raise InputError('--max-drop limits what int8 may lose, so it needs --int8.')
    for flag, is_given in {
        '--frame-size': frame_size,
        '--check-data': check_data,
        '--check-images': check_images,
        '--int8': calibration is not None,
    }.items():
        if is_given and format != 'onnx':
            raise InputError(f'{flag} needs --format onnx.')
    sides = _size(frame_size, '--frame-size')
    shipment = Shipment(load_run(run), out, thresholds, force)
    if format == 'pytorch':
        return export_pytorch(shipment)
    from mmclad.deploy.onnx.model import check_installed

    check_installed('--format onnx', 'onnx', 'onnxruntime')
    from mmclad.deploy.onnx.export import OnnxOptions, export_onnx

    named = _by_domain(check_data, shipment.run.domains, '--check-data')
    supplied = {name: str(portable_path(path).absolute()) for name, path in named.items()}
    return export_onnx(shipment, OnnxOptions(sides, supplied, _texts(check_images), calibration, _drops(max_drop)))


@_job
def inspect(
    config: AnyPath | None = None,
    *,
    data: AnyPath | None = None,
    val_data: AnyPath | None = None,
    draw: AnyPath | None = None,
    data_root: AnyPath | None = None,
    cfg_options: Options | None = None,
    **reading: Unpack[Reading],
) -> Inspection:
    """The images and boxes of each task of a config or a run, or of some labels as an update would read them."""
    from mmclad.deploy.inspection import inspect

    labels = _labels(data, 'data', val_data, data_root, reading)
    keys = dict(cfg_options or {}) | _root_key(None if data else data_root)
    return inspect(_text(config), labels, keys, _path(draw) if draw else None)


@_job
def score(
    truth: AnyPath, predictions: AnyPath, *, interpolation: Interpolation = 'coco', reviewed: bool = False
) -> Scores:
    """Score a COCO file of predictions from any tool."""
    from mmclad.evaluation.prediction_files import score_files

    _check_choice(interpolation, '--interpolation', *INTERPOLATIONS)
    return Scores(score_files(_path(truth), _path(predictions), interpolation, reviewed))


@_job
def compare(baseline: AnyPath, run: AnyPath, *, metric: str | None = None, resamples: int = 1000) -> Differences:
    """The difference between two runs, with a paired bootstrap interval over images."""
    from mmclad.report.comparison import differences
    from mmclad.runs.run import FinishedRun

    return differences(FinishedRun(baseline), FinishedRun(run), metric, _count(resamples, '--resamples'))


@_job
def report(runs: Paths, *, out: AnyPath = 'report.html', baseline: AnyPath | None = None) -> Report:
    """Write one HTML page for one run, or for several side by side."""
    from mmclad.report.comparison import as_text
    from mmclad.report.page import write_page
    from mmclad.runs.run import FinishedRun

    paths = [*_texts(baseline or ()), *_texts(runs)]
    comparison = write_page(list(map(FinishedRun, paths)), _path(out))
    return Report(path=_path(out), tables=[as_text(comparison)] if comparison else [], failed=[])


@_job
def sweep(
    configs: Paths,
    *,
    seeds: Sequence[int] = (0,),
    one_seed: Paths = (),
    orders: Sequence[str | Sequence[str]] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    judge_by: Literal['average', 'anytime', 'amca'] | None = None,
    work_dir: AnyPath = 'work_dirs/sweep',
    jobs: int | None = None,
    executor: Literal['slurm', 'local'] | None = None,
    executor_options: Options | None = None,
    allow_import: Sequence[str] = (),
    data_root: AnyPath | None = None,
    first_task_from: AnyPath | None = None,
    amp: bool = False,
    limit: int | None = None,
    no_images: bool = False,
    cfg_options: Options | None = None,
) -> Report:
    """Run each config with each seed, order of tasks and point of the grid. A text in the grid is read as typed."""
    from mmclad.report.comparison import as_text
    from mmclad.studies.candidates import list_candidates, list_repeats, parse_grid
    from mmclad.studies.workers import ClusterWorkers, Workers

    _check_choice(judge_by, '--judge-by', 'average', 'anytime', 'amca')
    if executor_options and not executor:
        raise InputError('--executor-options need --executor.')
    root = _path(work_dir)
    keys = _config_keys(cfg_options, None, None, amp, limit, no_images) | _root_key(data_root)
    keys |= _given(first_task_from=_text(first_task_from))
    typed = [
        f'{key}={value if isinstance(value, str) else repr(value)}'
        for key, values in (grid or {}).items()
        for value in values
    ]
    words = [f'{key}={value!r}' for key, value in keys.items()]
    repeats = list_repeats(seeds, orders, [*keys, *(grid or ())])
    first_seed = [repeat for repeat in repeats if repeat.seed == seeds[0]]
    listed = [(config, repeats) for config in _texts(configs)] + [(config, first_seed) for config in _texts(one_seed)]
    candidates = list_candidates(listed, words, parse_grid(typed))
    workers = ClusterWorkers(jobs, executor, dict(executor_options or {}), root) if executor else Workers(jobs)
    from mmclad.studies.sweep import Scheduler, failed_runs, run_sweep
    from mmclad.studies.tables import tables_output, write_tables

    output = tables_output(root)
    studies = run_sweep(candidates, root, Scheduler(workers, allow_import), judge_by)
    tables = [as_text(comparison, has_caption=True) for comparison in write_tables(studies, output)]
    return Report(path=root / 'report.html', tables=tables, failed=[run.name for run in failed_runs(studies)])


@_job
def prepare(sample: Literal['bdd-mini', 'bdd-night'], source: AnyPath, *, out: AnyPath | None = None) -> 'Cut':
    """Cut a BDD100K sample from the official download. It goes where its configs look, unless ``out`` is given."""
    from mmclad.studies.bdd_samples import cut_sample

    _check_choice(sample, 'The sample', 'bdd-mini', 'bdd-night')
    data_root = 'data/bdd-mini' if sample == 'bdd-mini' else 'data'
    return cut_sample(sample, _path(source), _path(out or data_root))


def _labels(
    data: AnyPath | None, name: str, val_data: AnyPath | None, data_root: AnyPath | None, reading: Reading
) -> 'Labels':
    from mmclad.deploy.labels import Labels

    if unknown := reading.keys() - Reading.__annotations__.keys():
        raise TypeError(f'There is no keyword {listing(sorted(unknown))}.')
    return Labels(
        _text(data),
        name,
        _text(val_data),
        images=_text(reading.get('images')),
        mapping={old: new or None for old, new in (reading.get('map') or {}).items()},
        drop_empty=reading.get('drop_empty', False),
        keep_empty=reading.get('keep_empty', False),
        reviewed=reading.get('reviewed', False),
        data_root=_text(data_root),
    )


def _config_keys(
    options: Options | None,
    work_dir: AnyPath | None,
    seed: int | None = None,
    amp: bool = False,
    limit: int | None = None,
    no_images: bool = False,
) -> dict[str, Any]:
    """The options, with the keywords that stand for config keys. Those win."""
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in (options or {}).items()
    }
    keywords = dict(work_dir=_text(work_dir), seed=seed, amp=amp or None, limit=limit)
    return plain | _given(**keywords, keep_images=False if no_images else None)


def _gate_options(
    ap: Drop | None, precision: Drop | None, recall: Drop | None, thresholds: str | None, force: bool = False
) -> 'GateOptions':
    from mmclad.deploy.gating import GateOptions
    from mmclad.gate.limits import AP, PRECISION, RECALL

    return GateOptions({AP: _drops(ap), PRECISION: _drops(precision), RECALL: _drops(recall)}, thresholds, force)


def _drops(drop: Drop | None) -> dict[str, float]:
    if isinstance(drop, Mapping):
        return {target or '': points for target, points in drop.items()}
    return {} if drop is None else {'': drop}


def _by_domain(paths: ByDomain | None, domains: Sequence[str], flag: str) -> dict[str, str]:
    if isinstance(paths, Mapping) or paths is None:
        return {name: os.fspath(path) for name, path in (paths or {}).items()}
    if len(domains) > 1:
        raise InputError(f'{flag} takes NAME=PATH, where the names are {listing(domains)}, and got "{paths}".')
    return {domains[0]: os.fspath(paths)}


def _root_key(data_root: AnyPath | None) -> dict[str, Any]:
    return _given(**{'scenario.data_root': _text(data_root)})


def _given(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _text(path: AnyPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _texts(paths: Any) -> list[str]:
    """One counts as a list of one."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _models(models: Models) -> list[Model]:
    return [models] if isinstance(models, str | os.PathLike | Detector) else list(models or ())


def _path(path: AnyPath) -> Path:
    return portable_path(os.fspath(path))


def _check_choice(value: str | None, flag: str, *choices: str) -> None:
    if value is not None and value not in choices:
        raise InputError(f'{flag} must be one of {listing(choices)}, and is "{value}".')


def _count(count: int, flag: str) -> int:
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f'{flag} must be a whole number from 1, and is {count!r}.')
    return int(count)


def _every(seconds: float | None) -> float | None:
    if seconds is not None and not 1e-6 <= seconds < math.inf:
        raise InputError(f'--every must be a number of seconds above 0, such as 0.5, and is {seconds:g}.')
    return seconds


def _score(score: float | None) -> float | None:
    if score is not None and not 0 <= score <= 1:
        raise InputError(f'--min-score must be from 0 to 1, and is {score:g}.')
    return score


def _size(size: Sequence[int] | None, flag: str, least: int = _SIDES[0]) -> tuple[int, int] | None:
    if size is None:
        return None
    if len(size) != 2 or not all(side in _SIDES and side >= least for side in size):
        raise InputError(f'{flag} must be a width and a height from {least} to {_SIDES[-1]}, and is {size!r}.')
    return int(size[0]), int(size[1])
