"""``mmclad sweep``."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from mmengine.utils import import_modules_from_strings

from mmclad.cli.flags import CONFIG_HELP, add_config_flags, add_list, add_training_flags, config_options, positive_int
from mmclad.config.options import parse_options
from mmclad.errors import InputError, MmcladError, as_input_error, listing
from mmclad.files import portable_path
from mmclad.report.comparison import as_text
from mmclad.studies.candidates import list_candidates, parse_grid
from mmclad.studies.workers import ClusterWorkers, Workers


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('configs', nargs='+', metavar='CONFIG', help=f'{CONFIG_HELP}. The first is the baseline')
    parser.add_argument('--seeds', nargs='+', action='extend', type=int, default=[], metavar='S', help='default: 0')
    add_list(parser, '--grid', 'KEY=A,B', "values to try on val; each config's best is then scored on test")
    parser.add_argument(
        '--judge-by', choices=('average', 'anytime', 'amca'), help='what wins a grid (default: average, or amca)'
    )
    parser.add_argument('--work-dir', default='work_dirs/sweep', metavar='DIR', help='default: %(default)s')
    parser.add_argument(
        '--jobs', type=positive_int, metavar='N', help='runs at one time (default: one for each free GPU or core)'
    )
    parser.add_argument('--executor', choices=('slurm', 'local'), help='hand the runs to this executor of submitit')
    add_list(parser, '--executor-options', 'KEY=VALUE', "submitit's parameters, as in slurm_partition=gpu")
    add_config_flags(parser)
    add_training_flags(parser)
    parser.add_argument('--first-task-from', metavar='RUN', help="take the first task's weights from another run")
    add_list(parser, '--allow-import', 'MODULE', 'import Python modules that the runs need', 'imports')


def run(
    configs: list[str],
    seeds: list[int],
    seed: int | None,
    grid: list[str],
    judge_by: str | None,
    work_dir: str,
    jobs: int | None,
    executor: str | None,
    executor_options: list[str],
    cfg_options: list[str],
    imports: list[str],
    launcher: str | None,
    resume: bool,  # a sweep always does
    **flags: Any,
) -> None:
    """Run every config with every seed and grid point, and write the tables."""
    if launcher not in (None, 'none') or (executor_options and not executor):
        raise InputError('A sweep starts its runs itself, each as one process. For Slurm, give --executor slurm.')
    with as_input_error('--allow-import'):
        import_modules_from_strings(imports)
    root = portable_path(work_dir)
    seeds = _all_seeds(seeds, seed)
    options = [*cfg_options, *(f'{key}={value!r}' for key, value in config_options([], **flags).items())]
    candidates = list_candidates(configs, options, parse_grid(grid), len(seeds))
    workers = ClusterWorkers(jobs, executor, parse_options(executor_options), root) if executor else Workers(jobs)
    from mmclad.studies.sweep import (
        Scheduler,  # only now, so that a mistake shows before torch has loaded
        failed_runs,
        run_sweep,
    )
    from mmclad.studies.tables import tables_output, write_tables

    output = tables_output(root)
    studies = run_sweep(candidates, seeds, root, Scheduler(workers, imports), judge_by)
    for comparison in write_tables(studies, output):
        print(as_text(comparison, has_caption=True), end='\n\n')
    print(f'The tables and report.html are in {root}')
    if failed := failed_runs(studies):
        raise MmcladError(
            f'{len(failed)} of the runs failed: {listing(run.name for run in failed)}. One that started has its '
            'messages in logs/output.log. The same command tries them again.'
        )


def _all_seeds(seeds: Sequence[int], seed: int | None) -> list[int]:
    return list(dict.fromkeys([*seeds, *([] if seed is None else [seed])])) or [0]
