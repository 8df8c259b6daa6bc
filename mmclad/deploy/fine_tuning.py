"""The experiment that fine-tunes a public model on a user's labels, with a recipe that suits the machine."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config, set_input_size
from mmclad.config.schema import IGNORE, ScenarioSpec, normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.frames import Frame
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.labels import Labels
from mmclad.deploy.public_models import BASE, CPU_SIZE, PublicModel, open_public_model
from mmclad.deploy.update import without_stored_images
from mmclad.engine.cores import Launch
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.runs.folder import RunFolder
from mmclad.speedups.switches import cpu_has_bfloat16

logger = logging.getLogger(__name__)
# Images are scaled until the median object's side has this many pixels, within the two bounds below.
_OBJECT_SIDE = 32
_LEAST_OF_TESTED_SIZE = 0.6  # DETR trains on shortest sides from 480, and is tested at 800
# A branch reads maps from this stride up, or from half of it if the median object spans fewer cells than these.
_BRANCH_STRIDE = 16
_LEAST_CELLS = 3
_BRANCH_RATE = 30  # times the rate of weights that are trained already
_FLIP = dict(type='RandomFlip', prob=0.5)
_NEW_CLASSES = PACKAGED_CONFIGS / '_base_' / 'public_new_classes.py'


@dataclass(frozen=True)
class Machine:
    """What the choices depend on."""

    has_gpu: bool
    has_bfloat16: bool  # in the CPU's hardware
    processes: int = 1

    @classmethod
    def here(cls, launcher: str | None) -> 'Machine':
        """This machine, with the number of processes that the launcher started."""
        return cls(torch.cuda.is_available(), cpu_has_bfloat16(), Launch.of(launcher).world_size)


def recipe(
    model: PublicModel,
    frames: Sequence[Frame],
    machine: Machine,
    has_new_classes: bool = False,
    size: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """The config keys that are chosen. A GPU trains all of the model, and a CPU what comes after the costly parts.

    DETR is the exception, since its decoder makes little of a new class on a frozen backbone.
    """
    is_detr = _is_detr(model.config)
    learns_whole = machine.has_gpu or (is_detr and has_new_classes)
    config = model.config | ({} if learns_whole else _frozen(model.config, machine))
    if size and 'architecture' in config:  # these fix the anchors of RT-DETR and D-FINE to one size
        fixed = ('anchor_image_size', 'eval_size')
        config['architecture'] = {key: value for key, value in config['architecture'].items() if key not in fixed}
    is_cached = config.get('frozen') == 'encoder'
    images_to_see, most_epochs = (100_000, 12) if machine.has_gpu else (1000, 4)
    workers = 2 if machine.has_gpu else 0
    load = dict(type='LoadImageFromFile')
    pack = dict(type='PackDetInputs')
    resize = _resize(model, frames, machine, size)
    flips = [] if is_cached else [_FLIP]  # a flipped image would be encoded again
    chosen = ConfigDict(
        model=config,
        amp=is_detr and machine.has_bfloat16 and not machine.has_gpu,
        methods=[dict(type='FeatureCache')] if is_cached else [],
        train_pipeline=[load, dict(type='LoadAnnotations'), resize, *flips, pack],
        test_pipeline=[load, resize, pack],
        train_cfg=dict(max_epochs=min(math.ceil(images_to_see / len(frames)), most_epochs)),
        train_dataloader=dict(batch_size=_batch_size(8 if machine.has_gpu else 4, machine), num_workers=workers),
        test_dataloader=dict(batch_size=1, num_workers=workers),  # so that no image is padded
    )
    if has_new_classes:
        learn_new_classes(chosen, len(frames), machine)
    return chosen


def learn_new_classes(config: ConfigDict, images: int, machine: Machine) -> None:
    """Change a config that ``recipe`` made, so that it can learn a class which its weights lack from so many images.

    DETR's encoder has learned to pass over all but its own classes, and no decoder can bring back what it dropped.
    """
    config.update(read_config(_NEW_CLASSES))
    model = config.model
    if _is_detr(model):
        model.auxiliary_loss = True
        model.architecture = dict(model.architecture, dropout=0.0)
    if model.get('frozen') == 'encoder':
        model.frozen = 'backbone'
    if _FLIP not in config.train_pipeline:
        config.train_pipeline.insert(-1, ConfigDict(_FLIP))
    images_to_see, most_epochs = (100_000, 100) if machine.has_gpu else (2600, 30)
    config.train_cfg = dict(max_epochs=min(math.ceil(images_to_see / images), most_epochs))
    if not machine.has_gpu:
        # Small batches give more steps. Images pass one by one, so that none is padded and each is found in the cache.
        config.train_dataloader.batch_size = _batch_size(2, machine)
        config.optim_wrapper.accumulative_counts = config.train_dataloader.batch_size // machine.processes


def learn_in_branches(config: ConfigDict, known: int, machine: Machine) -> None:
    """Set an update's config up for a model whose later classes have branches, and give any new classes one.

    The model keeps its input size, since its boxes would change with that.
    """
    scenario = Scenario(ScenarioSpec.model_validate(config.scenario.to_dict()))
    frames = scenario.splits('train')[0].frames
    present = {method.type: method for method in config.methods}
    groups = list(present.pop('Branches', {}).get('groups', ()))
    if known < len(scenario.classes):
        is_small = _median_side(frames, config.test_pipeline, known) < _LEAST_CELLS * _BRANCH_STRIDE
        groups.append(dict(first_label=known, stride=_BRANCH_STRIDE // 2 if is_small else _BRANCH_STRIDE))
    added = ['PseudoLabels', *([] if machine.has_gpu else ['FeatureCache'])]
    config.methods = [*(method for method in config.methods if method.type != 'Branches')]
    config.methods += [ConfigDict(type=name) for name in added if name not in present]
    config.methods += [ConfigDict(type='Branches', groups=groups)]
    config.optim_wrapper.paramwise_cfg.custom_keys['branches'] = dict(lr_mult=_BRANCH_RATE)

    labelled = scenario.spec.labels_of(scenario.tasks[0])
    if known < len(scenario.classes) or min(labelled) >= groups[0]['first_label']:
        images_to_see, most_epochs = (20_000, 60) if machine.has_gpu else (8800, 60)
    else:
        images_to_see, most_epochs = (100_000, 12) if machine.has_gpu else (1000, 4)
    config.train_cfg = dict(max_epochs=min(math.ceil(images_to_see / len(frames)), most_epochs) if frames else 1)
    # Images pass one by one, so that none is padded and each is found in the cache.
    config.train_dataloader.batch_size = _batch_size(2, machine)
    config.optim_wrapper.accumulative_counts = config.train_dataloader.batch_size // machine.processes


def _median_side(frames: Sequence[Frame], pipeline: Sequence[ConfigDict], first_label: int) -> float:
    """That of the objects of the later classes, in the model's input."""
    scale = next(step.scale for step in pipeline if step.get('scale'))
    sides = [
        np.sqrt(frame.boxes[frame.labels >= first_label, 2:].prod(1))
        * min(max(scale) / max(frame.size), min(scale) / min(frame.size))
        for frame in frames
        if frame.size
    ]
    return float(np.median(np.concatenate(sides))) if any(map(len, sides)) else 0


def _batch_size(least: int, machine: Machine) -> int:
    return machine.processes * math.ceil(least / machine.processes)


def _is_detr(model: Mapping[str, Any]) -> bool:
    return model.get('architecture', {}).get('model_type') == 'detr'


def _frozen(model: dict[str, Any], machine: Machine) -> dict[str, Any]:
    if model['type'] != 'HubDetector':
        is_resnet = model['backbone']['type'] in ('ResNet', 'ResNeXt')
        return dict(backbone=dict(model['backbone'], frozen_stages=4)) if is_resnet else {}
    if not _is_detr(model):
        return dict(frozen='backbone')
    return dict(frozen='encoder', frozen_dtype='bfloat16' if machine.has_bfloat16 else 'float32')


def _resize(
    model: PublicModel, frames: Sequence[Frame], machine: Machine, wanted: tuple[int, int] | None
) -> dict[str, Any]:
    sized = [(frame, frame.size) for frame in frames if frame.size]
    scale = wanted or model.size
    if not sized:  # the images are missing, which the run will report
        return dict(type=model.resize_type, scale=scale, keep_ratio=model.keeps_ratio)
    long, short = np.median([sorted(size, reverse=True) for _, size in sized], axis=0)
    if model.keeps_ratio and not wanted:
        sides = np.concatenate([np.sqrt(frame.boxes[:, 2:].prod(1)) * long / max(size) for frame, size in sized])
        tested = min(max(scale) / long, min(scale) / short)
        suited = _OBJECT_SIDE / np.median(sides) if len(sides) else tested
        factor = np.clip(suited, _LEAST_OF_TESTED_SIZE * tested, tested)
        if not machine.has_gpu:
            factor = min(factor, math.sqrt(math.prod(CPU_SIZE) / (long * short)))
        scale = (round(factor * long), round(factor * short))
    smooths = model.smooths and max(scale) < long
    return dict(type=model.resize_type, scale=scale, keep_ratio=model.keeps_ratio) | (
        dict(backend='pillow') if smooths else {}
    )


def fine_tuning_experiment(
    name: str,
    data: Labels,
    graph: Path | None,
    options: Mapping[str, Any],
    machine: Machine,
    resume: bool,
    size: tuple[int, int] | None = None,
) -> Experiment:
    """Choose all settings. A resumed run keeps those that it began with, on whatever machine."""
    source = name.rstrip('/') if '://' in name else str(portable_path(name).absolute())
    options = {'work_dir': f'work_dirs/{PurePosixPath(source).name}_{data.name.strip()}', **options}
    folder = RunFolder(options['work_dir'])
    if 'train_pipeline.2.scale' in options and 'test_pipeline.1.scale' not in options:
        raise InputError('With train_pipeline.2.scale it would train at one size and test at another. Use --size WxH.')
    if resume and folder.has_progress:
        config = folder.read_experiment().config
        config.update(ConfigDict(public_model=source, scenario=data.scenario(_classes(data))))
        if size:
            set_input_size(config, size)
        return experiment_of(config, folder.config, options)

    model = open_public_model(name)
    classes = _classes(data)
    config = read_config(BASE)
    config.update(ConfigDict(public_model=source, load_from=model.weights, scenario=data.scenario(classes)))
    matched = ClassGraph.load(graph).match(classes, model.classes)
    config.load_from_classes = _renamed(model.classes, matched)
    scenario = Scenario(ScenarioSpec.model_validate(config.scenario.to_dict()), options.get('limit'))
    train = scenario.splits('train')[0].frames
    chosen = recipe(model, train, machine, len(matched) < len(classes), size)
    config.update(ConfigDict(chosen, methods=[*chosen['methods'], *config.methods]))
    if options.get('keep_images') is False:
        without_stored_images(config)
    if not folder.has_progress:
        _log_classes(classes, matched)
    return experiment_of(config, BASE, options)


def _classes(data: Labels) -> list[str]:
    """The classes that have a box in the training labels, after ``--map``, in the file's order."""
    mapping = {normalize_name(old): new for old, new in data.mapping.items()}
    classes: dict[str, str] = {}
    for target in filter(None, (mapping.get(normalize_name(name), name) for name in data.boxed_classes())):
        classes.setdefault(normalize_name(target), target.strip())
    classes.pop(IGNORE, None)
    if not classes:
        raise InputError(f'{data.path} has no box to learn from{", after --map" if mapping else ""}.')
    return list(classes.values())


def _renamed(known: list[str], matched: Mapping[str, str]) -> list[str]:
    """The names of the weights' rows, with the user's name for each row that is kept."""
    ours = {theirs: name for name, theirs in matched.items()}
    return [ours.get(name, name) for name in known]


def _log_classes(classes: list[str], matched: Mapping[str, str]) -> None:
    kept = [name if name == theirs else f'{name} (from {theirs})' for name, theirs in matched.items()]
    logger.info('Classes that keep their weights: %s', listing(kept, 100))
    if fresh := [name for name in classes if name not in matched]:
        logger.info('New classes: %s. --class-graph can name synonyms for them.', listing(fresh, 100))
