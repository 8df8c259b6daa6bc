"""The commands that use a trained model: predict, select, label, test, gate, diff and export."""

import shlex
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mmclad import api
from mmclad.cli import flags
from mmclad.engine.cores import Launch
from mmclad.errors import GateFailed, listing, printable
from mmclad.gate.clearance import clearance_text
from mmclad.gate.sentences import failures, headlines
from mmclad.gate.verdict import Verdict
from mmclad.report.tables import cell_text, results_text, slices_text, table, taught_notes, taught_table
from mmclad.report.verdicts import verdict_markdown, verdict_text
from mmclad.runs.folder import RunFolder


def declare_predict(parser: ArgumentParser) -> None:
    """The arguments of ``predict``."""
    _add_model_and_footage(parser)
    parser.add_argument('--out', required=True, metavar='DIR')
    flags.add_min_score(parser, 'the least score that is drawn')
    parser.add_argument('--no-pictures', action='store_true', help='write the JSON alone')
    flags.add_thresholds(parser, "keep the boxes from each class's threshold: f1 (default), precision=0.9, recall=0.8")


def run_predict(**keywords: Any) -> None:
    """Predict, and say where the boxes are."""
    written = api.predict(**keywords)
    if keywords['thresholds']:
        print(table(['class', 'threshold'], [[name, f'{score:.3f}'] for name, score in written['thresholds'].items()]))
    print(f'The boxes of {written.images} images are in {written.path}')


def declare_select(parser: ArgumentParser) -> None:
    """The arguments of ``select``."""
    _add_model_and_footage(parser)
    parser.add_argument('--count', required=True, type=flags.positive_int, metavar='N', help='how many frames to pick')
    parser.add_argument('--out', required=True, metavar='DIR', help='where the frames and their pre-labels go')
    flags.add_min_score(parser, 'the least score of a pre-label')
    summary = 'footage of a domain that the model knows, and keeps no images of'
    flags.add_parsed(parser, '--check-data', 'NAME=PATH', summary, flags.paths_by_domain)
    flags.add_json(parser)


def run_select(model: str, out: str, as_json: bool, **keywords: Any) -> None:
    """Select, and say what to do next."""
    selection = api.select(model, out=out, **keywords)
    if as_json:
        flags.print_json(selection)
        return
    boxes = listing(f'{name} {number}' for name, number in selection['boxes'].items() if number)
    is_run = RunFolder(model).has_record
    command = f'update {shlex.quote(model)}' if is_run else 'train MODEL'
    for line in (
        _novelty_text(selection.novelty),
        f'Picked {len(selection.selected)} of {selection.frames} frames into {out}. Their pre-labels: {boxes}.',
        'Correct them in CVAT (annotations.json) or Label Studio (label-studio-tasks.json). With its export there:',
        f'  mmclad {command} --data {shlex.quote(out)} --name NAME --work-dir DIR',
    ):
        print(printable(line))


def declare_label(parser: ArgumentParser) -> None:
    """The arguments of ``label``."""
    parser.add_argument('model', metavar='MODEL', help=f'the model that is to learn: {flags.MODEL_HELP}')
    parser.add_argument('footage', nargs='*', metavar='FOOTAGE', help=flags.FOOTAGE_HELP)
    parser.add_argument('--out', required=True, metavar='DIR', help='where the frames and their labels go')
    flags.add_teacher(parser, 'the models that label (default: MODEL)')
    flags.add_list(parser, '--classes', 'NAME', "the classes to label (default: MODEL's)")
    flags.add_every(parser, default='0.5')
    parser.add_argument('--data', metavar='PATH', help='labels that lack some of the classes, to fill those in')
    summary = "labelled images to try the teachers on, beside a run's check images"
    flags.add_parsed(parser, '--check-data', 'NAME=PATH', summary, flags.paths_by_domain)
    flags.add_reading_flags(parser)
    parser.add_argument('--class-graph', metavar='FILE', help="more synonyms for the teachers' classes, in YAML")
    flags.add_json(parser)
    flags.add_launcher(parser)
    flags.add_allow_import(parser)


def run_label(as_json: bool, **keywords: Any) -> None:
    """Label, and print how well and what to do next."""
    labelling = api.label(**keywords)
    if not Launch.of(keywords['launcher']).is_main:
        return
    if as_json:
        flags.print_json(dict(labelling, path=str(labelling.path)))
        return
    print(table(*taught_table(labelling), text_columns=2))
    run = shlex.quote(keywords['model']) if RunFolder(keywords['model']).has_record else 'RUN'
    for line in (
        *taught_notes(labelling),
        f'Kept {labelling.images} of {labelling.frames} frames, which {labelling.path / "report.html"} shows.',
        'To learn from them:',
        f'  mmclad update {run} --unlabelled {shlex.quote(str(labelling.path))} --name NAME --work-dir DIR',
    ):
        print(printable(line))


def declare_test(parser: ArgumentParser) -> None:
    """The arguments of ``test``."""
    parser.add_argument('model', metavar='MODEL', help=flags.MODEL_HELP)
    flags.add_data_flags(parser)
    flags.add_list(parser, '--by', 'KEY', 'also score by size, by an image attribute, or by several as in size,weather')
    flags.add_config_flags(parser)
    parser.add_argument('--split', choices=('val', 'test'), help="the split to score (default: the run's)")
    flags.add_json(parser)
    flags.add_launcher(parser)
    flags.add_allow_import(parser)


def run_test(as_json: bool, **keywords: Any) -> None:
    """Score, and print the row and any slices."""
    results = api.test(**keywords)
    if not Launch.of(keywords['launcher']).is_main:
        return
    if as_json:
        flags.print_json(results)
    else:
        print('\n\n'.join([results_text(results), *([slices_text(results)] if keywords['by'] else [])]))


def declare_gate(parser: ArgumentParser) -> None:
    """The arguments of ``gate``."""
    summary = f'{flags.MODEL_HELP}; or a COCO file of predictions; or alone, an update to judge again'
    parser.add_argument('old', metavar='OLD', help=summary)
    parser.add_argument('new', nargs='?', metavar='NEW', help='the model that is to take its place')
    flags.add_parsed(parser, '--data', 'NAME=PATH', 'labelled images of each domain', flags.paths_by_domain)
    parser.add_argument('--answers', metavar='FILE', help='the answers.json of a review, in the folder of mmclad diff')
    flags.add_reading_flags(parser)
    flags.add_limit_flags(parser)
    flags.add_parsed(parser, '--min-gain', 'NAME=POINTS', "how far a domain's AP must rise", flags.drops)
    parser.add_argument('--limits', metavar='FILE', help='those flags as keys of a YAML or JSON file; a flag wins')
    parser.add_argument('--out', metavar='DIR', help='write gate.json, verdict.md and report.html there')
    printed = parser.add_mutually_exclusive_group()
    printed.add_argument('--json', dest='as_json', action='store_true', help='print JSON alone')
    printed.add_argument('--markdown', action='store_true', help='print Markdown alone, for a pull request')
    flags.add_allow_import(parser)


def run_gate(as_json: bool, markdown: bool, **keywords: Any) -> int:
    """Judge, and print the verdict."""
    gate = api.gate(**keywords)
    verdict = Verdict.from_json(gate)
    if as_json:
        flags.print_json(gate)
    elif markdown:
        print(verdict_markdown(verdict), end='')
    else:
        if sentences := headlines(verdict):
            print(*map(printable, sentences), '', sep='\n')
        show_verdict(verdict)
    return 0 if gate.passed else GateFailed.exit_status


def declare_diff(parser: ArgumentParser) -> None:
    """The arguments of ``diff``."""
    parser.add_argument('old', metavar='OLD', help=flags.MODEL_HELP)
    parser.add_argument('new', metavar='NEW', help='the model that is to take its place')
    parser.add_argument('footage', nargs='+', metavar='FOOTAGE', help=flags.FOOTAGE_HELP)
    parser.add_argument('--out', required=True, metavar='DIR', help='where review.html and questions.json go')
    parser.add_argument('--questions', type=flags.positive_int, default=100, metavar='N', help='default: %(default)s')
    flags.add_every(parser)
    flags.add_min_score(parser, 'the least score of a box')
    parser.add_argument('--seed', type=int, default=0, help='chooses the sample (default: %(default)s)')
    flags.add_json(parser)
    flags.add_allow_import(parser)


def run_diff(as_json: bool, **keywords: Any) -> None:
    """Compare, and print the signs and what to do next."""
    diff = api.diff(**keywords)
    if as_json:
        flags.print_json(dict(diff, path=str(diff.path)))
        return
    print('In {} frames the old model has {old} boxes, and the new one {new}.'.format(diff.frames, **diff['boxes']))
    if not diff.questions:
        print('They agree on every box, so there is nothing to ask.')
        return
    print(table(['class', 'gained', 'lost'], [[name, *counts.values()] for name, counts in diff['per_class'].items()]))
    if diff.flicker:
        old, new = (cell_text(diff['flicker'][side]['percent']) for side in ('old', 'new'))
        print(f'Flicker, in boxes that last one frame or miss one, per 100: {old} before, {new} after.')
    command = shlex.join(['mmclad', 'gate', keywords['old'], keywords['new'], '--answers'])
    for line in (
        'These are signs, not proof: a box that is gained may be an object, or a false alarm.',
        f'Open {diff.path}, and answer its {len(diff.questions)} questions. With the answers saved beside it:',
        f'  {command} {shlex.quote(str(diff.path.with_name("answers.json")))}',
    ):
        print(printable(line))


def show_verdict(verdict: Verdict, ending: str | None = None, advice: str = '') -> None:
    """Print a verdict's tables, and raise ``GateFailed`` unless it is a pass."""
    print(verdict_text(verdict), *filter(None, [ending]), sep='\n', flush=True)
    if not verdict.passed:
        raise GateFailed(printable(f'The gate failed: {failures(verdict)}.{advice}'))


def declare_export(parser: ArgumentParser) -> None:
    """The arguments of ``export``."""
    parser.add_argument('run', metavar='RUN', help='a run folder')
    parser.add_argument('--out', required=True, metavar='DIR')
    parser.add_argument(
        '--format',
        type=str.lower,
        choices=('pytorch', 'onnx'),
        default='pytorch',
        help='files for MMDetection or transformers (the default), or one checked graph from pixels to boxes',
    )
    flags.add_thresholds(parser, "the thresholds' rule: f1, precision=0.9 or recall=0.8 (default: the gate's)")
    parser.add_argument('--force', action='store_true', help='ship an update that failed its gate or was never judged')
    parser.add_argument(
        '--frame-size', type=flags.size, metavar='WxH', help="onnx: the camera's size (default: the check images')"
    )
    summary = 'onnx: labelled images of a domain whose check images the run lacks'
    flags.add_parsed(parser, '--check-data', 'NAME=PATH', summary, flags.paths_by_domain)
    flags.add_list(parser, '--check-images', 'IMAGES', 'onnx: files or folders of further images to check the graph on')
    parser.add_argument(
        '--int8', nargs='*', metavar='IMAGES', help="onnx: quantise, calibrated on these (default: the run's memory)"
    )
    summary = 'int8: how far a domain (default: 2) or a class may fall'
    flags.add_parsed(parser, '--max-drop', flags.DROP_FORM, summary, flags.drops)
    flags.add_allow_import(parser)


def run_export(**keywords: Any) -> None:
    """Export, and print what was checked and written."""
    export = api.export(**keywords)
    if 'check' in export:
        print('\n'.join(map(printable, _check_lines(export))))
    if export.int8_gate:
        calibrated_on = export['int8']['calibrated_on']
        print('int8 against float32, calibrated on {count} images ({source}):'.format(**calibrated_on))
        print(verdict_text(Verdict.from_json(export.int8_gate)))
    *first, last = map(str, export.paths)
    print(clearance_text(export))
    print(f'Wrote {", ".join(first)} and {last}')


def _add_model_and_footage(parser: ArgumentParser) -> None:
    parser.add_argument('model', metavar='MODEL', help=flags.MODEL_HELP)
    parser.add_argument('footage', nargs='+', metavar='FOOTAGE', help=flags.FOOTAGE_HELP)
    flags.add_every(parser)
    flags.add_allow_import(parser)


def _novelty_text(novelty: Any) -> str:
    if not novelty.familiar_shares:
        return (
            'Nothing is known of what the model was trained on. To hear whether the footage is new, give --check-data.'
        )
    if novelty.unfamiliar_share is None:
        return 'The run has too few images to tell whether the footage is new.'
    verdict = {True: 'is new', False: 'is not new', None: 'may be new'}[novelty.is_new]
    return (
        f"The footage {verdict} to the run: {novelty.unfamiliar_share:.0%} of its frames are unlike the run's images, "
        f'where 10% is usual. The nearest domain is {novelty.nearest}.'
    )


def _check_lines(description: Mapping[str, Any]) -> list[str]:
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
