"""A whole ``mmclad update``, against fine-tuning and scoring with stock MMDetection."""

import json
import time
from pathlib import Path

from benchmarks.commands import MMCLAD, in_turn, run_program
from benchmarks.race import Figures, with_speedup
from benchmarks.workload import Workload, write_images
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config

_SIZE = (640, 360)
_CONFIG = 'bdd_mini/finetune'
_EPOCHS = 4
_BATCH = 2


def update(folder: Path, images: int = 48) -> Figures:
    """Time both as whole processes. Each learns ``images`` for 4 epochs, and scores as many old and a quarter new.

    Stock scores before training too, as the gate does. ``speedup_if_scored_once`` leaves that out of its time.
    """
    for name, count in dict(train=images, old=images, new=images, new_val=images // 4).items():
        write_images(folder, name, count, _SIZE)
    run_program(folder, 'parent', _calling('train_parent', str(folder)))
    steps = _EPOCHS * images // _BATCH
    data = ['--data', 'new.json', '--val-data', 'new_val.json', '--name', 'new', '--max-drop', '100']
    ours = [*MMCLAD, 'update', 'parent', *data, '--work-dir', 'run', '--cfg-options', f'train_cfg.max_iters={steps}']
    figures = in_turn(folder, dict(stock=_calling('stock_update', str(folder), steps), ours=ours), laps=1)
    once = figures['stock']['seconds'] - json.loads((folder / 'first_scoring.json').read_text())
    return dict(speedup_if_scored_once=once / figures['ours']['seconds'], **with_speedup(figures))


def train_parent(folder: str) -> None:
    """Make a run of one step, with the methods that an imported model gets."""
    from mmclad.jobs import train

    options = {
        'methods': read_config(PACKAGED_CONFIGS / '_base_' / 'imported.py').methods,
        'scenario.tasks': [dict(name='old', val=dict(ann_file='old.json'))],
        'evaluation.split': 'val',
        'train_cfg': dict(max_iters=1),
        'work_dir': f'{folder}/parent',
    }
    train(Workload(Path(folder), _CONFIG).experiment(**options), 'none')


def stock_update(folder: str, steps: int) -> None:
    """Score the parent, fine-tune it, save it and score it."""
    from mmengine.runner import load_checkpoint, save_checkpoint

    workload = Workload(Path(folder), _CONFIG, tests=('old', 'new_val'))
    weights = f'{folder}/parent/model.pth'
    runner = workload.stock_runner(**workload.stock_training('new', steps), load_from=weights)
    load_checkpoint(runner.model, weights, strict=True)
    runner.call_hook('before_run')
    score = workload.stock_scoring(runner)
    began = time.perf_counter()
    score()
    Path(folder, 'first_scoring.json').write_text(json.dumps(time.perf_counter() - began))
    runner.train()
    save_checkpoint(runner.model.state_dict(), f'{folder}/stock.pth')
    score()


def _calling(function: str, *arguments: object) -> list[str]:
    root = str(Path(__file__).parents[1])
    return ['-c', f'import sys; sys.path.insert(0, {root!r}); import {__name__} as it; it.{function}(*{arguments!r})']
