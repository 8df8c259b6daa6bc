"""A sweep's tables and its page."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mmclad.files import read_bytes, write_text
from mmclad.files.outputs import Output
from mmclad.report.comparison import FORMATS, Comparison, final_scores, is_on_page, over_seeds
from mmclad.report.page import render_page
from mmclad.report.runs import Variant
from mmclad.report.tables import caption
from mmclad.runs.run import FinishedRun
from mmclad.studies.candidates import Candidate
from mmclad.studies.sweep import Repeats, Study

PUBLISHED = {
    'clad_d/finetune': 'average 59.8',
    'clad_d/d1_swin': '70.78 in the challenge (first place); forgetting 1.7',
    'clad_d/d1_r101': 'forgetting 14.3',
    'clad_d/d2': 'second place',
    'clad_d/d3': 'third place',
    'clad_c/finetune': 'amca 36.8',
    'clad_c/oversampling': 'amca 53.5',
    'clad_c/c1': 'first place',
    'clad_c/c2': 'second place',
    'clad_c/c3': 'amca 64.53 on test, 64.01 on val (third place)',
}
_PAGE = 'report.html'
_FINAL = 'After the last task'


def tables_output(root: Path) -> Output:
    """The place of a sweep's tables and page. Refuses a folder in which the user has files of their names."""
    page = root / _PAGE

    def is_ours(file: Path) -> bool:
        if file.stem != 'final':
            return is_on_page(file, page)
        # The page does not offer these, so they are known by their caption, or as empty tables.
        content = read_bytes(file)
        is_table = _FINAL.encode() in content or content == FORMATS[file.suffix[1:]]([]).encode()
        return is_table and is_on_page(page, page)

    names = [_PAGE, *(f'{stem}.{suffix}' for stem in ('table', 'final') for suffix in FORMATS)]
    return Output(root, 'mmclad-sweep', names, '--work-dir', is_ours)


def write_tables(studies: Sequence[Study], output: Output) -> list[Comparison]:
    """Write ``table.*``, ``final.*`` and ``report.html``, and give what is in the first."""
    by_scenario: dict[str, list[Study]] = defaultdict(list)
    for study in studies:
        by_scenario[_scenario(study.candidates[0])].append(study)
    results = []
    grids = []
    finals = []
    for group in by_scenario.values():
        track = 'classification' if group[0].candidates[0].experiment.settings.stream else 'detection'
        variants = list(map(_result, group))
        results.append(over_seeds(_caption(variants, track), track, variants))
        if any(variant.runs for variant in variants):
            finals.append(final_scores(f'{_FINAL}: {results[-1].caption}', variants))
        if tried := [_tried(runs, study) for study in group for runs in study.tuning]:
            title = f'The grid, judged by {group[0].judged_by}: {_caption(tried, track)}'
            grids.append(over_seeds(title, track, tried, has_gaps=False))
    shown = {run.name: FinishedRun(run.folder.path) for study in studies for run in study.final if run.is_finished}
    page = render_page(output.folder.resolve().name, [*results, *grids], list(shown.items()), finals)
    with output.writing() as root:
        for suffix, text_of in FORMATS.items():
            write_text(root / f'table.{suffix}', text_of([*results, *grids]))
            write_text(root / f'final.{suffix}', text_of(finals))
        write_text(root / _PAGE, page)
    return [*results, *grids]


def _scenario(candidate: Candidate) -> str:
    """Configs that agree in this share a table."""
    settings = candidate.experiment.settings
    scenario = settings.scenario
    evaluation = settings.evaluation
    tasks = sorted(task.name for task in scenario.ordered_tasks) if settings.stream is None else None
    return repr((tasks, scenario.classes, scenario.origin, settings.limit, evaluation.metric, evaluation.split))


def _caption(variants: Sequence[Variant], track: str) -> str:
    runs = [run for variant in variants for run in variant.runs]
    return caption(runs[0].results) if runs else f'{track}, with no finished run'


def _result(study: Study) -> Variant:
    first = study.candidates[0]
    notes = dict(published=PUBLISHED.get(first.recipe, ''))
    if not study.final:
        return Variant(
            first.config.removesuffix('.py'),
            {},
            [],
            notes | dict(failed='no point of the grid finished with every seed'),
        )
    return _variant(study.final, notes)


def _tried(runs: Repeats, study: Study) -> Variant:
    is_chosen = bool(study.final) and study.final[0].candidate is runs[0].candidate
    return _variant(runs, dict(chosen='yes' * is_chosen))


def _variant(runs: Repeats, notes: dict[str, str]) -> Variant:
    seeds: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        if run.failure:
            seeds[run.failure].append(run.repeat.name.removeprefix('seed'))
    failed = '; '.join(f'seed {", ".join(numbers)} failed: {failure}' for failure, numbers in seeds.items())
    finished = [FinishedRun(run.folder.path) for run in runs if run.is_finished]
    return Variant(runs[0].candidate.name, {}, finished, notes | dict(failed=failed), bool(runs[0].repeat.order))
