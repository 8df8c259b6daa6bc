#!/usr/bin/env python
"""Measures the figures in docs/results.md, on data that it generates. Needs Linux."""

import json
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # benchmarks/ is not installed

from benchmarks import (
    commands,
    crops,
    inference,
    labelling,
    labels,
    loading,
    many_tasks,
    selection,
    training,
    updating,
    waits,
)
from benchmarks.race import Figures

BENCHMARKS = dict(
    train_step=training.train_step,
    train_step_r50=training.train_step_r50,
    amp_step=training.amp_step,
    busy_machine=training.busy_machine,
    fast_paths=training.fast_paths,
    update=updating.update,
    distillation_step=training.distillation_step,
    score_file=commands.score_file,
    gate_files=commands.gate_files,
    score_domains=inference.score_domains,
    load_images=loading.load_images,
    start_up=commands.start_up,
    many_tasks=many_tasks.many_tasks,
    gpu_step=training.gpu_step,
    host_waits=waits.host_waits,
    read_labels=labels.read_labels,
    read_other_labels=labels.read_other_labels,
    crop_cache=crops.crop_cache,
    select_frames=selection.select_frames,
    label_frames=labelling.label_frames,
    label_video=labelling.label_video,
)


def main() -> None:
    """Run the chosen benchmarks, and print their figures."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('--only', nargs='+', choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument('--json', action='store_true', help='print JSON alone')
    arguments = parser.parse_args()
    figures = {}
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = BENCHMARKS[name](Path(folder))
        if not arguments.json:
            print(*_lines(name, figures[name]), sep='\n', flush=True)
    if arguments.json:
        print(json.dumps(figures))


def _lines(name: str, figures: Figures) -> Iterator[str]:
    parts = {key: value for key, value in figures.items() if isinstance(value, dict)}
    yield f'{name}: ' + ', '.join(f'{key} {_text(value)}' for key, value in figures.items() if key not in parts)
    for key, part in parts.items():
        yield from (f'  {line}' for line in _lines(key, part))


def _text(value: object) -> str:
    if isinstance(value, list):
        return ' to '.join(map(_text, value))
    return f'{value:.3g}' if isinstance(value, float) else str(value)


if __name__ == '__main__':
    main()
