"""Generated images, and one experiment on them as mmclad and as stock MMDetection would run it."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
from mmengine.config import ConfigDict
from PIL import Image

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.datasets.formats.coco import to_coco
from mmclad.datasets.frames import Frame
from mmclad.files import write_json

CLASSES = ['car', 'person', 'truck', 'bus']
_BOXES = 12


def write_images(folder: Path, name: str, count: int, size: tuple[int, int]) -> None:
    """Write grainy blotches, which compress about as street photographs do, and ``<name>.json`` with random boxes."""
    random = np.random.default_rng(list(name.encode()))
    frames = []
    for number in range(count):
        blotches = Image.fromarray(random.integers(16, 240, (size[1] // 24, size[0] // 24, 3), np.uint8))
        grain = random.integers(6, size=(size[1], size[0], 1), dtype=np.uint8)
        Image.fromarray(np.asarray(blotches.resize(size)) + grain).save(
            path := folder / f'{name}-{number}.jpg', quality=90
        )
        sides = size[0] * np.exp(random.uniform(-4.2, -1.8, (_BOXES, 1)) + random.normal(0, 0.2, (_BOXES, 2)))
        boxes = np.hstack([random.random((_BOXES, 2)) * (size - sides), sides])
        frames.append(Frame(number, path, size, {}, boxes, np.arange(_BOXES) % len(CLASSES), np.zeros(_BOXES, bool)))
    write_json(folder / f'{name}.json', to_coco(frames, CLASSES, range(len(CLASSES))))


@dataclass(frozen=True)
class Workload:
    """A packaged config with random first weights. Each task trains on ``train.json``."""

    folder: Path
    config: str
    tests: tuple[str, ...] = ('test',)  # a task for each
    options: dict[str, Any] = field(default_factory=dict)

    def experiment(self, **options: Any) -> Experiment:
        """The workload as mmclad runs it, with dotted keys changed."""
        from mmclad.models.pretrained import without_pretrained

        config = read_config(path := PACKAGED_CONFIGS / f'{self.config}.py')
        tasks = [dict(name=str(index), test=dict(ann_file=f'{name}.json')) for index, name in enumerate(self.tests)]
        config.model = without_pretrained(config.model)
        config.scenario = dict(
            data_root=str(self.folder), classes=CLASSES, train=dict(ann_file='train.json'), tasks=tasks
        )
        steady = {
            'train_cfg': dict(max_iters=10_000),
            'train_dataloader': dict(batch_size=2),
            'test_dataloader.num_workers': 0,
            'param_scheduler': [],
            'optim_wrapper.optimizer.lr': 1e-5,
            'work_dir': mkdtemp(dir=self.folder),
        }
        return experiment_of(config, path, steady | self.options | options)

    def stock_dataset(self, name: str, pipeline: list[ConfigDict]) -> dict[str, Any]:
        """The config of a ``CocoDataset`` of ``<name>.json``."""
        files = dict(data_root=str(self.folder), ann_file=f'{name}.json', data_prefix=dict(img=''))
        return dict(type='CocoDataset', metainfo=dict(classes=CLASSES), pipeline=pipeline, **files)

    def stock_runner(self, **arguments: Any) -> Any:
        """MMEngine's Runner with the same model."""
        from mmengine.runner import Runner

        experiment = self.experiment()
        return Runner(
            model=experiment.section('model'),
            work_dir=experiment.settings.work_dir,
            default_scope='mmdet',
            default_hooks=dict(checkpoint=None),
            env_cfg=experiment.section('env_cfg'),
            randomness=dict(seed=0),
            log_level='ERROR',
            **arguments,
        )

    def stock_training(self, name: str, steps: int) -> dict[str, Any]:
        """The Runner's arguments for so many steps on ``<name>.json``."""
        config = self.experiment().config
        dataset = self.stock_dataset(name, config.train_pipeline)
        return dict(
            train_dataloader=dict(config.train_dataloader, dataset=dataset, sampler=dict(type='InfiniteSampler')),
            train_cfg=dict(by_epoch=False, max_iters=steps),
            optim_wrapper=dict(config.optim_wrapper),
        )

    def stock_scoring(self, runner: Any) -> Callable[[], None]:
        """A function that scores the Runner's model on each test set, with ``CocoMetric``."""
        from mmengine.runner import TestLoop

        config = self.experiment().config
        loops = []
        with redirect_stdout(io.StringIO()):  # pycocotools prints
            for name in self.tests:
                dataset = dict(self.stock_dataset(name, config.test_pipeline), test_mode=True)
                sampler = dict(type='DefaultSampler', shuffle=False)
                metric = dict(type='CocoMetric')
                loader = dict(config.test_dataloader, dataset=dataset, sampler=sampler)
                loops.append(TestLoop(runner, loader, dict(metric, ann_file=str(self.folder / f'{name}.json'))))

        def score() -> None:
            with redirect_stdout(io.StringIO()):
                for runner._test_loop in loops:
                    runner.test_loop.run()

        return score


def lap_hook(lap: Callable[[], None], steps: int = 1, task: int = 0) -> dict[str, str]:
    """The config of a hook that ends a lap after every so many steps of a task."""
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS

    @HOOKS.register_module()
    class LapHook(Hook):
        def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
            if runner.iter % steps == 0 and (task == 0 or runner.train_loop.stage.index == task):
                lap()

    return dict(type='LapHook')
