"""The config keys that mmclad reads itself, with their types and defaults. MMEngine builds the others."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from mmclad.config.names import CHALLENGE_IOU, Interpolation, MetricName, SplitName, normalize_name
from mmclad.config.names import METRIC_NAMES as METRIC_NAMES
from mmclad.config.names import SPLITS as SPLITS
from mmclad.errors import listing, suggestion

Rule = Literal['one_pass', 'order', 'batch_size', 'memory', 'parameters']
IGNORE = 'ignore'


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, and leave a list or tuple as it is."""
    return value if isinstance(value, list | tuple) else [value]


Filter = dict[str, Annotated[list[bool | int | float | str], BeforeValidator(as_list)]]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list), Field(min_length=1)]
PerTask = Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(min_length=1)]


class Section(BaseModel):
    """A part of the config in which an unknown key is a mistake."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode='before')
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f'there is no key "{key}". {suggestion(key, cls.model_fields)}')
        return values


class SplitSpec(Section):
    """Where the labels and images of a split are, and which of them count."""

    ann_file: str | None = None
    img_dir: str | None = None
    where: Filter | None = None


class SplitsSpec(Section):
    """The train, val and test splits."""

    train: SplitSpec | None = None
    val: SplitSpec | None = None
    test: SplitSpec | None = None


class UnlabelledSpec(Section):
    """Frames without labels that a task also learns from."""

    footage: Names  # image files, folders and videos, and folders that `label` wrote
    teachers: Names | None = None  # which an update had label the other footage, into its own folder
    every: float | None = Field(default=None, gt=0, allow_inf_nan=False)  # seconds between a video's frames
    max_frames: PositiveInt = 10_000
    tags: str | None = None  # a JSON file with each image's attributes, for the task's `where`
    with_labels: bool = True  # whether the task's train split is used too


class TaskSpec(SplitsSpec):
    """One task of a scenario."""

    name: str = Field(min_length=1)
    where: Filter = {}
    classes: Names | None = None  # those that it has labels for, if not all
    published: dict[SplitName, NonNegativeInt] | None = None
    unlabelled: UnlabelledSpec | None = None

    @property
    def uses_labels(self) -> bool:
        """Whether it trains on its train split."""
        return self.unlabelled is None or self.unlabelled.with_labels


class ScenarioSpec(SplitsSpec):
    """The ``scenario`` key: the data, the classes and the tasks."""

    data_root: str = '.'
    classes: Names
    class_map: dict[str, str | None] = {}  # None leaves a class out, and 'ignore' makes its boxes ignored regions
    tasks: list[TaskSpec] = Field(min_length=1)
    order: Names | None = None
    train_fraction: float | None = Field(default=None, gt=0, lt=1)
    hold_out: float | None = Field(default=None, gt=0, lt=1)
    drop_empty: bool = False
    keep_empty: bool | None = None  # images without boxes have no objects, however many they are
    drop_other_images: bool | None = None  # a task trains only on the images that have an object of its classes
    reviewed: bool | None = None  # boxes with a score are labels; unset, it stays out of a run's stored config
    origin: str | None = None

    @model_validator(mode='after')
    def _check_names(self) -> 'ScenarioSpec':
        tasks = [task.name for task in self.tasks]
        for key, names in dict(classes=self.classes, tasks=tasks, order=self.order or []).items():
            if repeated := [name for name, count in Counter(map(normalize_name, names)).items() if count > 1]:
                raise ValueError(f'{key} has {listing(repeated)} more than once.')
        for name in self.order or []:
            if name not in tasks:
                raise ValueError(f'order has "{name}", which is no task. {suggestion(name, tasks)}')
        for name in (name for task in self.tasks for name in task.classes or ()):
            if normalize_name(name) not in map(normalize_name, self.classes):
                raise ValueError(f'a task has "{name}", which is not in classes. {suggestion(name, self.classes)}')
        if self.drop_empty and self.keep_empty:
            raise ValueError('set only one of drop_empty and keep_empty.')
        if self.train_fraction and self.hold_out:
            raise ValueError('set only one of train_fraction and hold_out.')
        return self

    @property
    def ordered_tasks(self) -> list[TaskSpec]:
        """The tasks to run, in their order."""
        by_name = {task.name: task for task in self.tasks}
        return [by_name[name] for name in self.order or by_name]

    def labels_of(self, task: TaskSpec) -> list[int]:
        """The labels of the classes that a task has boxes for."""
        names = set(map(normalize_name, task.classes or self.classes))
        return [label for label, name in enumerate(self.classes) if normalize_name(name) in names]


class TrainSpec(Section):
    """The ``train_cfg`` key: how long each task trains."""

    max_epochs: PerTask | None = None
    max_iters: PerTask | None = None
    for_images: PositiveInt | None = None  # what max_iters is meant for. Larger tasks scale it by the square root

    @model_validator(mode='after')
    def _check_one_length(self) -> 'TrainSpec':
        if (self.max_epochs is None) == (self.max_iters is None):
            raise ValueError('set one of max_epochs and max_iters, and the other to None.')
        if self.for_images and not self.max_iters:
            raise ValueError('for_images scales max_iters. A length in epochs follows the data already.')
        if not self.lengths[0]:
            raise ValueError('the first task cannot have a length of 0. Only later tasks can be left untrained.')
        return self

    @property
    def lengths(self) -> list[int]:
        """Each task's steps or epochs. The last repeats."""
        return self.max_iters or self.max_epochs or []


class LoaderSpec(Section):
    """The settings of a data loader."""

    batch_size: PositiveInt = 1
    num_workers: NonNegativeInt = 0


class TrainLoaderSpec(LoaderSpec):
    """The ``train_dataloader`` key."""

    repeat_below: float | None = Field(default=None, gt=0, le=1)


class CheckpointSpec(Section):
    """The ``checkpoint`` key: how often a run saves, and how many checkpoints it keeps."""

    every_steps: PositiveInt | None = None
    every_minutes: float | None = Field(default=10, gt=0)
    keep: int = Field(default=2, ge=2)


class TuningSpec(Section):
    """The ``tuning`` key: which speed-ups are on."""

    cpu: bool = True
    gpu: bool = True
    batched: bool | None = None  # R-CNN's step for all images at once. Unset, it comes with the GPU's tuning


class EvaluationSpec(Section):
    """The ``evaluation`` key: the metric, and the split that it scores."""

    metric: MetricName = 'mAP50'
    split: Literal['val', 'test'] = 'test'
    interpolation: Interpolation = 'coco'
    class_iou: dict[str, Annotated[float, Field(gt=0, lt=1)]] = CHALLENGE_IOU


class ContinuousEvaluationSpec(Section):
    """The ``continuous_evaluation`` key: after how many steps a detector is scored, and on how many images a domain."""

    every: PositiveInt
    images: PositiveInt = 32


class CheckSpec(Section):
    """The ``check`` key: the images that an update's gate measures on."""

    size: PositiveInt = 200
    data: dict[str, str] = {}  # labels for the domains whose check images are not in the run


class GateSpec(Section):
    """The ``gate`` key, which an update writes: how it is to be judged, and what it was built on."""

    limits: dict[str, Any]
    thresholds: str
    forced: bool = False  # it was built on a run that had not passed its gate
    ancestors: list[dict[str, Any]] = []
    # The held-out images whose labels are the parent's own predictions, by the names that a run stores them under.
    model_labelled: list[str] = []


class HeldOutSpec(Section):
    """Some boxes of one annotation file."""

    ann_file: str
    img_dir: str | None = None
    where: Filter = {}
    unless: list[Filter] = []
    classes: Names | None = None


class StreamSpec(Section):
    """The ``stream`` key: how boxes become the samples of a classification stream."""

    size: int = Field(default=64, ge=8, le=1024)
    min_area: float = Field(default=1024, ge=0)
    margin: NonNegativeInt = 5
    box_flag: str | None = None
    by_time: bool = False
    held_out: dict[str, list[HeldOutSpec]] = {}
    val: str = 'val'
    domain: str | None = None
    test_every: PositiveInt | None = None
    lift: Annotated[list[Rule], BeforeValidator(as_list)] = []
    cache_dir: str | None = None

    @model_validator(mode='after')
    def _check_val(self) -> 'StreamSpec':
        if self.val != 'val' and self.val not in self.held_out:
            raise ValueError(f'val is "{self.val}", which is not in held_out. {suggestion(self.val, self.held_out)}')
        return self


class Settings(BaseModel):
    """The top-level keys that mmclad reads. Others are left alone, since a config may have helper variables."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    scenario: ScenarioSpec
    stream: StreamSpec | None = None  # makes it a classification run
    joint: bool = False
    train_cfg: TrainSpec
    train_dataloader: TrainLoaderSpec
    test_dataloader: LoaderSpec = LoaderSpec()
    evaluation: EvaluationSpec = EvaluationSpec()
    continuous_evaluation: ContinuousEvaluationSpec | None = None
    checkpoint: CheckpointSpec = CheckpointSpec()
    check: CheckSpec = CheckSpec()
    gate: GateSpec | None = None
    tuning: TuningSpec = TuningSpec()
    keep_images: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)
    limit: PositiveInt | None = None
    amp: bool = False
    load_from: str | None = None
    load_from_classes: list[str] | None = None  # names for the rows of `load_from`, in place of those that it has
    public_model: str | None = None  # what `train MODEL` started from
    pretraining: str | None = None
    first_task_from: str | None = None
    parent: str | None = None  # the run that an update starts from
    imported: str | None = None  # the checkpoint that stands in for training
    work_dir: str

    @model_validator(mode='after')
    def _check_stream(self) -> 'Settings':
        if self.stream and any(task.classes for task in self.scenario.tasks):
            raise ValueError('in a stream, a task cannot have classes of its own.')
        if self.stream and self.continuous_evaluation:
            raise ValueError('continuous_evaluation is for detectors. In a stream, set stream.test_every.')
        if self.stream and self.train_dataloader.repeat_below:
            raise ValueError('train_dataloader.repeat_below is for detectors: a stream shows each sample once.')
        if (self.stream or self.joint) and any(task.unlabelled for task in self.scenario.tasks):
            raise ValueError('neither a stream nor joint training can use unlabelled footage.')
        return self


class OptimWrapperOutline(BaseModel):
    """What ``optim_wrapper`` must have."""

    optimizer: dict[str, Any]
    accumulative_counts: PositiveInt = Field(strict=True)


class MMEngineSections(BaseModel):
    """The outline of what MMEngine builds. The rest is checked by building it."""

    model: dict[str, Any]
    methods: list[dict[str, Any]]
    optim_wrapper: OptimWrapperOutline
    param_scheduler: Annotated[list[dict[str, Any]], BeforeValidator(as_list)]
    custom_imports: dict[str, Any]
    custom_hooks: list[dict[str, Any]]
    default_hooks: dict[str, dict[str, Any] | None]
    visualizer: dict[str, Any]


class DetectionSections(MMEngineSections):
    """The MMEngine sections of a detection run."""

    train_pipeline: list[dict[str, Any]] = Field(min_length=1)
    test_pipeline: list[dict[str, Any]] = Field(min_length=1)


class StreamSections(MMEngineSections):
    """The MMEngine sections of a classification run."""

    augmentations: list[dict[str, Any]]
