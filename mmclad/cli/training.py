"""The commands that make runs: ``train``, ``import``, ``update`` and ``sweep``."""

from argparse import ArgumentParser
from typing import Any

from mmclad import api
from mmclad.cli import flags
from mmclad.cli.models import show_verdict
from mmclad.engine.cores import Launch
from mmclad.errors import InputError, MmcladError, listing, printable
from mmclad.gate.sentences import headline
from mmclad.gate.verdict import Verdict
from mmclad.report.tables import caption, results_text, scores_text
from mmclad.studies.candidates import parse_grid

_MODEL_HELP = 'hf://owner/name, mmdet://config-name or a folder saved by transformers'
_FIRST_TASK_HELP = "take the first task's weights from another run"


def declare_train(parser: ArgumentParser) -> None:
    """The arguments of ``train``."""
    parser.add_argument('config', metavar='CONFIG|MODEL', help=f'{flags.CONFIG_HELP}; or, with --data, {_MODEL_HELP}')
    flags.add_config_flags(parser)
    parser.add_argument('--work-dir', help='the run folder (default: work_dirs/<folder>_<config> or <model>_<name>)')
    flags.add_training_flags(parser)
    parser.add_argument('--size', type=flags.size, metavar='WxH', help='the input size for training and testing')
    parser.add_argument('--first-task-from', metavar='RUN', help=_FIRST_TASK_HELP)
    flags.add_data_flags(parser)
    parser.add_argument('--name', help='what to call the domain of --data (default: base)')
    parser.add_argument('--class-graph', metavar='FILE', help="more synonyms for the MODEL's classes, in YAML")
    flags.add_allow_import(parser)


def run_train(**keywords: Any) -> None:
    """Train, and print the scores. A run that learned next to nothing says so first."""
    run = api.train(**keywords)
    if not Launch.of(keywords['launcher']).is_main:
        return
    from mmclad.deploy.shortfall import shortfall  # only now, since it loads torch

    if failure := shortfall(run):
        print(f'{failure}\n')
    print(f'{results_text(run.results)}\nThe run is in {run.path}')


def declare_import(parser: ArgumentParser) -> None:
    """The arguments of ``import``."""
    parser.add_argument('config', help="the model's MMDetection config")
    parser.add_argument('checkpoint', help='its weights')
    flags.add_data_flags(parser, required=True)
    parser.add_argument('--name', default='base', help='what to call the domain that it knows (default: %(default)s)')
    parser.add_argument('--work-dir', required=True, metavar='RUN', help='the run folder to make')
    parser.add_argument(
        '--class-order',
        choices=('config', 'annotations'),
        help="where the two differ, which the model's outputs follow",
    )
    flags.add_no_images(parser)
    flags.add_config_flags(parser)


def run_import(**keywords: Any) -> None:
    """Import, and print each class's scores."""
    run = api.import_(**keywords)
    metrics = list(dict.fromkeys(['mAP50', 'mAP', run.results.metric]))
    print(f'{printable(caption(run.results))}\n{scores_text(run.results["scores"][0][0], metrics)}')
    print(f'The run is in {run.path}')


def declare_update(parser: ArgumentParser) -> None:
    """The arguments of ``update``."""
    parser.add_argument(
        'run', metavar='RUN|MODEL', help=f'a run folder, which is not changed; or, with --add-classes, {_MODEL_HELP}'
    )
    flags.add_data_flags(parser)
    flags.add_list(parser, '--unlabelled', 'FOOTAGE', f'to learn from: {flags.FOOTAGE_HELP}, or one that label wrote')
    flags.add_teacher(parser, 'stronger models that label that footage first')
    flags.add_every(parser, default='0.5 with --teacher, and otherwise all')
    parser.add_argument('--name', required=True, help="the domain's name; one that the run has is extended")
    parser.add_argument('--work-dir', required=True, metavar='NEW', help='the run folder to make')
    parser.add_argument(
        '--add-classes', nargs='*', action='extend', metavar='NAME', help='learn these too (default: all that it lacks)'
    )
    flags.add_limit_flags(parser)
    summary = 'labelled images of an old domain, to join or be its check set'
    flags.add_parsed(parser, '--check-data', 'NAME=PATH', summary, flags.paths_by_domain)
    parser.add_argument('--force', action='store_true', help='build on a RUN that failed its gate, or has no verdict')
    flags.add_config_flags(parser)
    flags.add_training_flags(parser)
    flags.add_allow_import(parser)


def run_update(**keywords: Any) -> None:
    """Update, and print the verdict. It starts with what became of the new domain."""
    run = api.update(**keywords)
    if Launch.of(keywords['launcher']).is_main and run.gate:
        verdict = Verdict.from_json(run.gate)
        head = [headline(verdict, run.results.rows[-1]), '', caption(run.results)]
        print('\n'.join(map(printable, head)))
        show_verdict(verdict, ending=f'The run is in {run.path}', advice=f' The run is kept; see {run.folder.gate}.')


def declare_sweep(parser: ArgumentParser) -> None:
    """The arguments of ``sweep``."""
    parser.add_argument('configs', nargs='+', metavar='CONFIG', help=f'{flags.CONFIG_HELP}. The first is the baseline')
    parser.add_argument('--seeds', nargs='+', action='extend', type=int, default=[], metavar='S', help='default: 0')
    flags.add_list(parser, '--one-seed', 'CONFIG', 'further configs, which run with the first seed alone')
    flags.add_list(parser, '--orders', 'TASK,TASK', 'orders of the tasks to average over, each with every seed')
    flags.add_list(parser, '--grid', 'KEY=A,B', "values to try on val; each config's best is then scored on test")
    parser.add_argument(
        '--judge-by', choices=('average', 'anytime', 'amca'), help='what wins a grid (default: average, or amca)'
    )
    parser.add_argument('--work-dir', default='work_dirs/sweep', metavar='DIR', help='default: %(default)s')
    parser.add_argument(
        '--jobs', type=flags.positive_int, metavar='N', help='runs at one time (default: one for each free GPU or core)'
    )
    parser.add_argument('--executor', choices=('slurm', 'local'), help='hand the runs to this executor of submitit')
    summary = "submitit's parameters, as in slurm_partition=gpu"
    flags.add_parsed(parser, '--executor-options', 'KEY=VALUE', summary, flags.options)
    flags.add_config_flags(parser)
    flags.add_training_flags(parser)
    parser.add_argument('--first-task-from', metavar='RUN', help=_FIRST_TASK_HELP)
    flags.add_allow_import(parser)


def run_sweep(
    seeds: list[int], seed: int | None, grid: list[str], launcher: str | None, resume: bool, **keywords: Any
) -> None:
    """Sweep, and print the tables. A sweep always resumes."""
    if launcher not in (None, 'none'):
        raise InputError('A sweep starts its runs itself, each as one process. For Slurm, give --executor slurm.')
    seeds = [*seeds, *([] if seed is None else [seed])] or [0]
    swept = api.sweep(seeds=seeds, grid=parse_grid(grid), **keywords)
    for table in swept.tables:
        print(table, end='\n\n')
    print(f'The tables and report.html are in {swept.path.parent}')
    if swept.failed:
        raise MmcladError(
            f'{len(swept.failed)} of the runs failed: {listing(swept.failed)}. One that started has its messages in '
            'logs/output.log. The same command tries them again.'
        )
