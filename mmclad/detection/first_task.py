"""Lets a run take its first task from another run: the weights, and their predictions too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmdet.models import BaseDetector

from mmclad.boxes import Boxes
from mmclad.config.experiment import Experiment
from mmclad.config.options import import_components
from mmclad.datasets.frames import Frame
from mmclad.detection.scoring import Scorer
from mmclad.engine.method_set import build_methods, configure_model
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.methods import Method
from mmclad.models.weights import read_weights
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.folder import RunFolder, RunRecord
from mmclad.runs.results import read_truth

# What shapes neither the first task's weights nor their predictions, or is compared in another way.
_UNRELATED = ('methods', 'continuous_evaluation', 'check', 'keep_images', 'custom_imports', 'pretraining', 'train_cfg')
# What shapes only the predictions, or is compared in another way.
_OF_SCORING = ('evaluation', 'test_dataloader', 'test_pipeline', 'scenario.tasks', 'scenario.order')


@dataclass(frozen=True)
class FirstTask:
    """What decides a first task's weights, as far as a config tells. ``borrow_first_task`` checks the rest."""

    key: str
    changed_model: str | None  # the model's config, if the methods change it

    @classmethod
    def of(cls, experiment: Experiment, methods: Sequence[Method]) -> 'FirstTask | None':
        """That of an experiment whose methods have not shaped its model yet. None if it cannot share one."""
        settings = experiment.settings
        model = experiment.section('model')
        is_special = settings.joint or settings.parent or settings.imported or settings.first_task_from
        task = settings.scenario.ordered_tasks[0]
        if is_special or task.unlabelled or not all(method.idle_in_first_task for method in methods):
            return None
        configure_model(methods, model, settings.seed)
        lengths = {name: by_task[0] for name, by_task in settings.train_cfg if by_task}
        key = sorted(experiment.decisive_keys([*_ignored(experiment), *_OF_SCORING]).items()), task, lengths
        return cls(repr(key), None if model == experiment.config.model else repr(model))

    def serves(self, other: 'FirstTask') -> bool:
        """Whether a run with the other can borrow this one. Methods can change its model, but not change it back."""
        return self.key == other.key and self.changed_model in (None, other.changed_model)


def borrow_first_task(experiment: Experiment, methods: Sequence[Method], record: RunRecord) -> Checkpoint:
    """The checkpoint at the end of the first task's steps, with the weights of the run in ``first_task_from``."""
    folder = RunFolder(experiment.settings.first_task_from or '')
    if not folder.task_model(0).is_file():
        raise InputError(f'first_task_from: {folder.path} is no run that has finished its first task.')
    other = folder.read_experiment()
    earlier = folder.read_record()
    import_components(other.config)

    both = [*methods, *build_methods(other.section('methods'), Method, 'detection')]
    reasons = [
        f'{type(method).__name__} acts during the first task' for method in both if not method.idle_in_first_task
    ]
    configure_model(methods, other.config.model, experiment.settings.seed)
    reasons += other.differences(experiment, [*_ignored(experiment, other), *_OF_SCORING])
    theirs, ours = (each.settings.scenario.ordered_tasks[0] for each in (other, experiment))
    reasons += ['it learns from unlabelled footage'] if ours.unlabelled else []
    compared: dict[str, tuple[object, object]] = {
        'the first task': (theirs, ours),
        'its steps': (earlier.steps[0], record.steps[0]),
        'the number of ranks': (earlier.first_world_size, record.first_world_size),
    }
    for name in earlier.annotation_hashes.keys() & record.annotation_hashes.keys():
        compared[f'the hash of {name}'] = earlier.annotation_hashes[name], record.annotation_hashes[name]
    reasons += [f'{name}: {before} -> {now}' for name, (before, now) in compared.items() if before != now]
    if reasons:
        lines = ''.join(f'\n  {reason}' for reason in reasons)
        raise InputError(f'The first task of {folder.path} is not the one that this run would train:{lines}')
    return Checkpoint(0, record.steps[0], state_dict=read_weights(folder.task_model(0)).tensors)


def borrow_predictions(experiment: Experiment, scorer: Scorer, detector: BaseDetector) -> list[Boxes] | None:
    """What the borrowed weights found on each of the scorer's frames. None unless this run would find the same."""
    folder = RunFolder(experiment.settings.first_task_from or '')
    files = [folder.predictions_file(0, column) for column in range(len(scorer.splits))]
    if not all(file.is_file() for file in files):
        return None
    if max(frame.path.stat().st_mtime for frame in scorer.frames) > files[0].stat().st_mtime:
        return None
    other = folder.read_experiment()
    has_same_root = other.settings.scenario.data_root == experiment.settings.scenario.data_root
    if not has_same_root or other.differences(experiment, _ignored(experiment, other)):
        return None
    by_image: dict[Path, Boxes] = {}
    for column, split in enumerate(scorer.splits):
        truth = read_truth(folder, column)
        if _names(truth.frames) != _names(split.frames):  # an image with no label file is in no hash
            return None
        found = Detections.read(files[column], truth)
        by_image |= zip((frame.path for frame in split.frames), found.per_image(len(split.frames)), strict=True)
    stored = [by_image[frame.path] for frame in scorer.frames]

    # No config shows a change of the code or the processor, so one batch is predicted again.
    batch = scorer.frames[: scorer.inference.loader.batch_size]
    fresh = Detections.join(scorer.inference.detect(detector, batch, lambda count: None))
    return stored if fresh.size and fresh.as_lists() == Detections.join(stored[: len(batch)]).as_lists() else None


def _names(frames: Sequence[Frame]) -> list[str]:
    return [frame.path.name for frame in frames]


def _ignored(*experiments: Experiment) -> list[str]:
    """A config's helper variables count only through the keys that they fill."""
    return [*_UNRELATED, *(key for experiment in experiments for key in experiment.config if key.startswith('_'))]
