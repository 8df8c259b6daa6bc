#!/usr/bin/env python
"""Tries the gate, with no flags, on updates that should pass and on updates that should fail. It resumes if stopped."""

import contextlib
import csv
import io
import random
import shutil
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmclad.cli import main as mmclad
from mmclad.demo.scenes import write_scenes
from mmclad.files import read_json, write_json

Labels = dict[str, Any]
DOMAINS = ('city', 'highway', 'night', 'rain')
# The generator's category ids.
CAR = 3
TRUCK = 4
TRAM = 5
REAL_DOMAINS = dict(
    highway=dict(timeofday={'daytime'}, weather={'clear', 'overcast'}, scene={'highway'}),
    night=dict(timeofday={'night'}),
    rain=dict(timeofday={'daytime'}, weather={'rainy'}),
)
REAL_STEPS = 150


@dataclass(frozen=True)
class Trial:
    """One update, which leaves a run of its name."""

    name: str
    parent: str
    flags: list[object]
    kind: str = 'harmless'


def generated(folder: Path, seed: int) -> Iterator[Trial]:
    """Updates of the demo's detector. The harmless ones have right labels and the default recipe."""
    if not (folder / 'scenes').is_dir():
        write_scenes(folder / 'scenes', train=(400, 0, 0, 0))
    _train(folder / 'gen-city', 'demo/best', folder / 'scenes')

    def data(domain: str, count: int, change: Callable[[Labels], None] = lambda _: None) -> list[object]:
        nonlocal seed
        seed += 1
        labels = _scenes(folder / 'data' / f'{domain}-{count}-{seed}', domain, count, seed, change)
        return ['--data', labels, '--name', 'town' if domain == 'city' else domain, '--seed', seed]

    def footage(seed: int) -> list[object]:
        images = _scenes(folder / 'data' / f'footage-{seed}', 'night', 200, seed, lambda _: None).parents[1] / 'val'
        return ['--unlabelled', images, '--name', 'night']

    for count in (160, 60):
        yield from (Trial(f'{domain}-{count}', 'gen-city', data(domain, count)) for domain in DOMAINS)
    yield Trial('rain-after-night', 'night-160', data('rain', 160))
    yield Trial('highway-after-rain', 'rain-after-night', data('highway', 160))
    yield Trial('more-night', 'night-160', data('night', 100))
    yield Trial('night-among-three', 'highway-160', data('night', 160))
    yield Trial('unlabelled-night', 'gen-city', footage(seed + 100))
    yield Trial('rain-after-unlabelled', 'unlabelled-night', data('rain', 160))

    # Replay and merging would keep most of this harm from the model, and the gate would have nothing to find.
    unprotected: list[object] = ['--cfg-options', 'methods=[]']
    _copy_without_checked_trams(folder / 'gen-city', folder / 'gen-blind')
    harmful = {
        'cars-twice-too-wide': ('gen-city', data('city', 160, _widen_cars)),
        'cars-labelled-as-trucks': ('gen-city', data('city', 160, _call_cars_trucks)),
        'training-boxes-misplaced': ('gen-city', data('city', 160, _misplace_training_boxes)),
        'unchecked-trams-vanish': ('gen-blind', data('city', 160, _drop_trams)),
        'unlabelled-night-lost': ('unlabelled-night', data('highway', 160)),
    }
    for name, (parent, flags) in harmful.items():
        yield Trial(name, parent, [*flags, *unprotected], 'harmful')
    # The scores sink, but the ranking holds. This must pass, and say that the thresholds have to be replaced.
    sparse = data('city', 160, _drop_training_boxes)
    yield Trial('most-training-boxes-missing', 'gen-city', [*sparse, *unprotected], 'mended by thresholds')


def real(folder: Path, root: Path, seed: int) -> Iterator[Trial]:
    """Updates of the BDD100K sample's detector, each on a domain's training images, of which a fifth is held out."""
    _train(folder / 'real-city', 'bdd_mini/best', root)
    labels = read_json(root / 'annotations' / 'instance_train.json')
    for number, parent in enumerate(['real-city'] * 3 + ['real-night-1', 'real-rain-2', 'real-highway-0']):
        domain = list(REAL_DOMAINS)[[0, 1, 2, 2, 0, 1][number]]
        where = REAL_DOMAINS[domain]
        images = [image for image in labels['images'] if all(image[key] in where[key] for key in where)]
        ids = {image['id'] for image in images}
        boxes = [box for box in labels['annotations'] if box['image_id'] in ids]
        write_json(folder / 'data' / f'{domain}.json', dict(labels, images=images, annotations=boxes))
        data = ['--data', folder / 'data' / f'{domain}.json', '--images', root / 'train', '--name', domain]
        options = ['--seed', seed + number, '--cfg-options', f'train_cfg.max_iters={REAL_STEPS}']
        yield Trial(f'real-{domain}-{number}', parent, [*data, *options])


def _train(run: Path, config: str, root: Path) -> None:
    if not (run / 'results.json').is_file():
        _run(
            'train',
            config,
            '--data-root',
            root,
            '--work-dir',
            run,
            '--resume',
            '--cfg-options',
            'scenario.order=[city]',
        )


def _scenes(folder: Path, domain: str, count: int, seed: int, change: Callable[[Labels], None]) -> Path:
    split = 'train' if domain == 'city' else 'val'
    path = folder / 'SSLAD-2D' / 'labeled' / 'annotations' / f'instance_{split}.json'
    if not path.is_file():
        write_scenes(folder, [count * (name == domain) for name in DOMAINS], test=0, seed=seed)
        labels = read_json(path)
        change(labels)
        write_json(path, labels)
    return path


def _widen_cars(labels: Labels) -> None:
    for box in labels['annotations']:
        if box['category_id'] == CAR:
            x, y, width, height = box['bbox']
            left = max(x - width / 2, 0)
            box['bbox'] = [left, y, min(x + 1.5 * width, 160) - left, height]


def _call_cars_trucks(labels: Labels) -> None:
    for box in labels['annotations']:
        box['category_id'] = TRUCK if box['category_id'] == CAR else box['category_id']


def _drop_training_boxes(labels: Labels) -> None:
    """Each image but those of the last fifth, which is held out, keeps one box."""
    boxes = random.Random(0).sample(labels['annotations'], len(labels['annotations']))
    last_trained = 0.8 * len(labels['images'])
    kept = {box['image_id'] if box['image_id'] <= last_trained else -box['id']: box for box in boxes}
    labels['annotations'] = sorted(kept.values(), key=lambda box: box['id'])


def _misplace_training_boxes(labels: Labels) -> None:
    """Each box but those of the last fifth moves right by up to 60% of its width, which spoils the new domain."""
    generator = random.Random(0)
    for box in labels['annotations']:
        if box['image_id'] <= 0.8 * len(labels['images']):
            x, y, width, height = box['bbox']
            x += width * generator.uniform(0, 0.6)
            box['bbox'] = [min(x, 160 - width), y, width, height]


def _drop_trams(labels: Labels) -> None:
    labels['annotations'] = [box for box in labels['annotations'] if box['category_id'] != TRAM]


def _copy_without_checked_trams(run: Path, copy: Path) -> None:
    if not copy.is_dir():
        path = shutil.copytree(run, copy) / 'check' / 'domain-0.json'
        check = read_json(path)
        write_json(path, dict(check, images=[image for image in check['images'] if 'Tram' not in image['classes']]))


def _run(*arguments: object) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        return mmclad(list(map(str, arguments)))


def _row(trial: Trial, status: int, gate: dict[str, Any]) -> dict[str, object]:
    lines = [line for kind in ('lines', 'tight_lines', 'shipping_lines', 'kept_lines') for line in gate[kind]]
    changes = [line for line in gate['lines'] if not line['name']]
    old = [line['since_parent']['difference'] for line in changes if line['footage'] == 'old']
    failed = (
        ' '.join(filter(None, (line['measure'], line['name'], line['domain']))) for line in lines if line['failed']
    )
    return dict(
        trial=trial.name,
        data='BDD100K sample' if trial.name.startswith('real') else 'generated scenes',
        kind=trial.kind,
        status=status,
        new_domain=gate['new_domain'],
        replace_thresholds=gate['replace_thresholds'],
        worst_old_change=round(min(old), 1),
        failed='; '.join(failed),
    )


def main() -> None:
    """Print a row of CSV for each trial."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('folder', type=Path, help='where the data and the runs go')
    parser.add_argument(
        '--data-root', type=Path, help='the BDD100K sample, to try its updates in place of generated ones'
    )
    parser.add_argument('--seed', type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    root = arguments.data_root
    trials = real(folder, root.absolute(), arguments.seed) if root else generated(folder, arguments.seed)
    writer = csv.writer(sys.stdout, lineterminator='\n')
    for number, trial in enumerate(trials):
        run = folder / trial.name
        # A parent that failed is built on all the same, so that every trial is made.
        status = _run('update', folder / trial.parent, *trial.flags, '--work-dir', run, '--resume', '--force')
        row = _row(trial, status, read_json(run / 'gate.json'))
        if number == 0:
            writer.writerow(row)
        writer.writerow(row.values())
        sys.stdout.flush()


if __name__ == '__main__':
    main()
