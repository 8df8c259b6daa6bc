"""Whole processes: scoring and judging large files, and how soon the light commands finish on small input."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.race import Figures, Lap, summary, with_speedup
from benchmarks.workload import CLASSES
from mmclad.datasets.formats.coco import to_coco
from mmclad.datasets.frames import Frame
from mmclad.demo.scenes import write_scenes
from mmclad.evaluation.detections import Detections
from mmclad.files import write_json

MMCLAD = ['-m', 'mmclad']
_HOTCOCO = """
import json
from hotcoco import COCO, COCOeval

truth = COCO('truth.json')
scores = COCOeval(truth, truth.loadRes('found.json'), 'bbox')
scores.evaluate(), scores.accumulate(), scores.summarize()
print(json.dumps(dict(mAP=100 * scores.stats[0], mAP50=100 * scores.stats[1])))
"""
# A small process starts each program, since the system never reports a peak of memory below that of the parent.
_MEASURE = """
import resource, subprocess, sys, time

began = time.perf_counter()
status = subprocess.call(sys.argv[2:], stdout=open(sys.argv[1], 'w'), stderr=subprocess.STDOUT)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)
sys.exit(status)
"""


def score_file(folder: Path, images: int = 10_108, laps: int = 5) -> Figures:
    """Time ``mmclad score`` against hotcoco. Each image has 10 objects, and 50 detections near them."""
    _write_truth_and_predictions(folder, images, ['found.json'], per_object=5)
    programs = dict(hotcoco=['-c', _HOTCOCO], ours=[*MMCLAD, 'score', 'truth.json', 'found.json', '--json'])
    figures = in_turn(folder, programs, laps)
    theirs, ours = (json.loads((folder / f'{name}.out').read_text().splitlines()[-1]) for name in programs)
    return dict(with_speedup(figures), largest_gap=max(abs(ours[key] - theirs[key]) for key in theirs))


def gate_files(folder: Path, images: int = 10_000, laps: int = 3) -> Figures:
    """Time ``mmclad gate`` on two files of predictions. Each image has 10 objects, and 100 detections near them."""
    _write_truth_and_predictions(folder, images, ['old.json', 'new.json'], per_object=10)
    return in_turn(folder, dict(ours=[*MMCLAD, 'gate', 'old.json', 'new.json', '--data', 'truth.json']), laps)


def _write_truth_and_predictions(folder: Path, images: int, names: Sequence[str], per_object: int) -> None:
    random = np.random.default_rng(0)
    boxes = np.dstack([random.uniform(0, 800, (images, 10, 2)), np.exp(random.uniform(2.5, 5.5, (images, 10, 2)))])
    labels = random.integers(len(CLASSES), size=(images, 10))
    frames = [
        Frame(index, Path(f'{index}.jpg'), (1920, 1080), {}, boxes[index].round(2), labels[index], np.zeros(10, bool))
        for index in range(images)
    ]
    write_json(folder / 'truth.json', dict(to_coco(frames, CLASSES, range(len(CLASSES))), info={}))
    for name in names:
        near = boxes.repeat(per_object, axis=1).reshape(-1, 4)
        errors = random.uniform(0.02, 0.6, len(near))
        near += np.tile(near[:, 2:], 2) * errors[:, None] * random.uniform(-1, 1, near.shape)
        scores = (1 - errors) * random.uniform(0.5, 1, len(errors))
        owners = np.arange(images).repeat(10 * per_object)
        found = Detections(owners, near.round(2), scores.round(5), labels.repeat(per_object))
        write_json(folder / name, found.to_coco(frames, range(len(CLASSES))))


def start_up(folder: Path) -> Figures:
    """Each command's time as a share of that which importing MMDetection's models takes."""
    write_scenes(folder, train=(8, 8, 8, 8), test=4)
    config = ['demo/finetune', '--data-root', '.']
    run_program(folder, 'train', [*MMCLAD, 'train', *config, '--work-dir', 'run', '--limit', '4'])
    programs = dict(
        mmdet=['-c', 'import mmclad, mmdet.models'],
        help=[*MMCLAD, '--help'],
        inspect=[*MMCLAD, 'inspect', *config],
        score=[*MMCLAD, 'score', 'run/predictions/truth-0.json', 'run/predictions/after-3-on-0.json'],
        report=[*MMCLAD, 'report', 'run'],
    )
    figures = in_turn(folder, programs, laps=3)
    return {
        name: dict(share=times['seconds'] / figures['mmdet']['seconds'], **times) for name, times in figures.items()
    }


def in_turn(folder: Path, programs: Mapping[str, Sequence[str]], laps: int) -> dict[str, Figures]:
    """Run each program, given as Python's arguments, so many times."""
    rounds = [{name: run_program(folder, name, arguments) for name, arguments in programs.items()} for _ in range(laps)]
    return {name: summary([lap[name] for lap in rounds]) for name in programs}


def run_program(folder: Path, name: str, arguments: Sequence[str]) -> Lap:
    """Run a program, with its output in the file NAME.out."""
    output = folder.absolute() / f'{name}.out'
    command = [sys.executable, '-I', '-S', '-c', _MEASURE, str(output), sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f'{name} failed:\n{output.read_text()}')
    return Lap(*map(float, done.stdout.split()))
