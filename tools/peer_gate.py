#!/usr/bin/env python
"""Gates a YOLO that Ultralytics trained and exported, and compares our boxes from its ONNX files with its own.

It needs ultralytics installed apart, since that is AGPL and no dependency of mmclad. ``--rfdetr`` needs rfdetr too.

    pip install --no-deps --target peer ultralytics ultralytics-thop polars polars-runtime-32 psutil
    pip install --no-deps --target peer rfdetr 'supervision<0.30' 'pyDeprecate<0.10' defusedxml
    PYTHONPATH=.:peer python tools/peer_gate.py WORK_DIR --photos data/bdd-mini/val --rfdetr

It prints each figure as a row of JSON.
"""

import json
import os
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
import yaml
from scipy.optimize import linear_sum_assignment

from mmclad.boxes import Boxes
from mmclad.demo.scenes import HEIGHT, SPRITES, WIDTH, write_scenes
from mmclad.deploy.models import pixels_of
from mmclad.deploy.run import open_model
from mmclad.files import read_json

Row = dict[str, Any]
Predict = Callable[[np.ndarray], Boxes]

SEED = 0
LEAST_SCORE = 0.001
COMPARED_IMAGES = 40
COMPARED_SIDE = 224  # no image has this size, so each is scaled
# Each domain's place in the arguments of `write_scenes`, and the split that its scenes are written to.
DOMAINS = dict(city=((1, 0, 0, 0), 'train'), night=((0, 0, 1, 0), 'val'))
TRAINING = dict(
    imgsz=WIDTH,
    rect=True,
    batch=16,
    nbs=16,
    optimizer='AdamW',
    lr0=0.002,
    warmup_epochs=1,
    warmup_bias_lr=0.0,
    scale=0.1,
    device='cpu',
    workers=0,
    amp=False,
    val=False,
    plots=False,
    seed=SEED,
)
EXPORTS: dict[str, dict[str, Any]] = {
    'raw': {},
    'raw, dynamic': dict(dynamic=True),
    'raw, batch of 3': dict(batch=3),
    'raw, half': dict(quantize=16),
    'end-to-end': dict(nms=False),
    'end-to-end, dynamic': dict(nms=False, dynamic=True),
    'nms=True': dict(nms=True, conf=LEAST_SCORE),
}


def offline_ultralytics(work_dir: Path) -> Any:
    """The package, with its telemetry, downloads, installs and loggers off."""
    settings_dir = work_dir / 'settings'
    settings_dir.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE='true', YOLO_AUTOINSTALL='false', YOLO_CONFIG_DIR=str(settings_dir))
    import ultralytics

    ultralytics.settings.update({key: False for key, value in ultralytics.settings.items() if value is True})
    # It would download this font, even when offline.
    font = Path(matplotlib.get_data_path()) / 'fonts' / 'ttf' / 'DejaVuSans.ttf'
    shutil.copy(font, ultralytics.utils.USER_CONFIG_DIR / 'Arial.ttf')
    return ultralytics


def write_domain(root: Path, domain: str, count: int, seed: int) -> Path:
    """Write scenes of one domain with YOLO's labels. Gives the data set's YAML file."""
    shares, split = DOMAINS[domain]
    write_scenes(root / 'drawn', [count * share for share in shares], test=0, seed=seed)
    drawn = root / 'drawn' / 'SSLAD-2D' / 'labeled'
    shutil.copytree(drawn / split, root / 'images', dirs_exist_ok=True)
    content = read_json(drawn / 'annotations' / f'instance_{split}.json')
    shutil.rmtree(root / 'drawn')
    rows = {image['id']: '' for image in content['images']}
    for box in content['annotations']:
        x, y, width, height = box['bbox']
        fractions = (x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT
        rows[box['image_id']] += f'{box["category_id"] - 1} {" ".join(map(str, fractions))}\n'
    (root / 'labels').mkdir(exist_ok=True)
    for image in content['images']:
        (root / 'labels' / image['file_name']).with_suffix('.txt').write_text(rows[image['id']])
    data = root / 'data.yaml'
    data.write_text(yaml.safe_dump(dict(path=str(root), train='images', val='images', names=list(SPRITES))))
    return data


def trained(yolo: Any, start: str | Path, domain: str, images: int, epochs: int, work_dir: Path) -> Path:
    """The weights after learning one domain. Those of an earlier call are kept."""
    weights = work_dir / f'{domain}.pt'
    if not weights.exists():
        data = write_domain(work_dir / f'{domain}-train', domain, images, SEED)
        model = yolo(start)
        model.train(data=data, epochs=epochs, project=work_dir / 'runs', name=domain, exist_ok=True, **TRAINING)
        shutil.copy(model.trainer.last, weights)
    return weights


def exported(model: Any, graph: Path, **options: Any) -> Path:
    """Export a model of Ultralytics to that file. Its simplifier would need a further package."""
    return Path(model.export(format='onnx', simplify=False, device='cpu', **options)).replace(graph)


def gate_rows(old: Path, new: Path, work_dir: Path) -> Iterator[Row]:
    """What the gate's command says of each domain, on fresh scenes."""
    data = [f'{domain}={write_domain(work_dir / domain, domain, 100, SEED + 1)}' for domain in DOMAINS]
    command = [sys.executable, '-m', 'mmclad', 'gate', str(old), str(new), '--data', *data, '--json']
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    for line in json.loads(done.stdout)['lines']:
        if line['name'] is None:
            change = line['since_parent']
            yield dict(
                check='gate',
                graph='YOLO26n, raw',
                images=f'{line["images"]} {line["domain"]} scenes',
                before=f'{change["baseline"]:.1f}',
                after=f'{change["other"]:.1f}',
                change='{difference:+.1f} ({low:+.1f} to {high:+.1f})'.format_map(change),
                verdict='failed' if line['failed'] else 'ok',
                exit_status=done.returncode,
            )


def shaken(network: torch.nn.Module) -> None:
    """A new DETR has layers of zeros, which would give the same boxes for every image."""
    for weight in network.parameters():
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)


def ultralytics_boxes(model: Any, batch: int, image: np.ndarray) -> Boxes:
    """What Ultralytics predicts. It takes BGR, and would run a dynamic graph at 640 pixels unless told its size."""
    images = [image[..., ::-1].copy()] * batch
    found = model.predict(images, imgsz=COMPARED_SIDE, conf=LEAST_SCORE, device='cpu', verbose=False)[0].boxes
    corners = found.xyxy.numpy().clip(0, image.shape[1::-1] * 2)  # it cuts YOLO's boxes to the image, but not RT-DETR's
    return Boxes(corners, found.conf.numpy(), found.cls.numpy())


def ultralytics_graphs(ultralytics: Any, weights: Path) -> Iterator[tuple[str, Path, Predict]]:
    """Each kind of export, with Ultralytics' own way to run it."""
    for number, (name, options) in enumerate(EXPORTS.items()):
        graph = exported(
            ultralytics.YOLO(weights), weights.with_name(f'export{number}.onnx'), imgsz=COMPARED_SIDE, **options
        )
        theirs = ultralytics.YOLO(graph, task='detect')
        yield f'YOLO26n, {name}', graph, partial(ultralytics_boxes, theirs, options.get('batch', 1))
    torch.manual_seed(SEED)
    detr = ultralytics.RTDETR('rtdetr-l.yaml')
    shaken(detr.model)
    # The running statistics of a new network would let the image fade away in the first layers.
    for layer in detr.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    detr.model.train()(torch.rand(4, 3, COMPARED_SIDE, COMPARED_SIDE))
    detr.save(weights.with_name('rtdetr.pt'))
    graph = exported(
        ultralytics.RTDETR(weights.with_name('rtdetr.pt')), weights.with_name('detr.onnx'), imgsz=COMPARED_SIDE
    )
    yield 'RT-DETR-L, random weights', graph, partial(ultralytics_boxes, ultralytics.RTDETR(str(graph)), 1)


def rfdetr_graph(work_dir: Path) -> tuple[str, Path, Predict]:
    """An export with COCO's category ids, and rfdetr's own way to run it."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    import rfdetr.inference

    torch.manual_seed(SEED)
    model = rfdetr.RFDETRNano(pretrain_weights=None, device='cpu', resolution=256)
    shaken(model.model.model)
    graph = Path(model.export(output_dir=str(work_dir), verbose=False))
    theirs = rfdetr.inference.RFDETRInference(graph)
    classes = open_model(graph).classes

    def predict(image: np.ndarray) -> Boxes:
        found = theirs.predict(image, threshold=LEAST_SCORE)
        found = found[np.isin(found.data['class_name'], model.class_names)]  # it keeps the labels that have no class
        return Boxes(found.xyxy, found.confidence, list(map(classes.index, found.data['class_name'])))

    return 'RF-DETR Nano, random weights', graph, predict


def differences(ours: Sequence[Boxes], theirs: Sequence[Boxes]) -> Row:
    """The largest differences between boxes that are paired one to one in each class, and how many have no partner."""
    pixels, scores = [], []
    for first, second in zip(ours, theirs, strict=True):
        for label in np.unique(first.labels):
            mine, other = first[first.labels == label], second[second.labels == label]
            apart = np.abs(mine.xyxy[:, None] - other.xyxy).max(axis=2)
            scores_apart = np.abs(mine.scores[:, None] - other.scores)
            pairs = linear_sum_assignment(apart + scores_apart)
            pixels += apart[pairs].tolist()
            scores += scores_apart[pairs].tolist()
    unpaired = sum(map(len, [*ours, *theirs])) - 2 * len(pixels)
    return dict(boxes=len(pixels), unpaired=unpaired, pixels=f'{max(pixels):.5f}', score=f'{max(scores):.7f}')


def comparison_rows(name: str, graph: Path, predict: Predict, folders: Mapping[str, Path]) -> Iterator[Row]:
    """How far our boxes are from the maker's, for the same file and the same pixels."""
    for kind, folder in folders.items():
        images = list(map(pixels_of, sorted(folder.glob('*.jpg'))[:COMPARED_IMAGES]))
        figures = differences(open_model(graph).detect(images), list(map(predict, images)))
        yield dict(check='boxes', graph=name, images=f'{len(images)} {kind}', **figures)


def show(rows: Iterable[Row], package: str) -> None:
    """Print each row, with the version of the package that it is about."""
    for row in rows:
        print(json.dumps(row | dict(peer=f'{package} {version(package)}')), flush=True)


def main() -> None:
    """Train on city scenes, fine-tune on night scenes, gate the two exports, and compare each layout."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('work_dir', type=Path, help='weights that it holds from an earlier call are used again')
    parser.add_argument('--photos', type=Path, required=True, help='a folder of JPEG files that are not square')
    parser.add_argument('--rfdetr', action='store_true', help='also compare an export of RF-DETR')
    arguments = parser.parse_args()
    work_dir = arguments.work_dir.resolve()
    ultralytics = offline_ultralytics(work_dir)
    yolo = ultralytics.YOLO
    city = trained(yolo, 'yolo26n.yaml', 'city', 640, 12, work_dir)
    night = trained(yolo, city, 'night', 320, 6, work_dir)
    old = exported(yolo(city), work_dir / 'old.onnx', imgsz=(HEIGHT, WIDTH))
    new = exported(yolo(night), work_dir / 'new.onnx', imgsz=(HEIGHT, WIDTH))
    show(gate_rows(old, new, work_dir), 'ultralytics')
    folders = dict(scenes=work_dir / 'city' / 'images', photos=arguments.photos)
    for name, graph, predict in ultralytics_graphs(ultralytics, city):
        show(comparison_rows(name, graph, predict, folders), 'ultralytics')
    if arguments.rfdetr:
        show(comparison_rows(*rfdetr_graph(work_dir), folders), 'rfdetr')


if __name__ == '__main__':
    main()
