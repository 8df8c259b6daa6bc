"""Trained detectors that are no runs: on the Hub, in a folder, or in MMDetection's zoo. Small files describe them."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import mmengine
import torch
from mmdet.registry import DATASETS
from mmengine.config import ConfigDict
from pydantic import BaseModel, Field, PositiveFloat

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.config.names import normalize_name
from mmclad.deploy.export import THRESHOLDS, read_thresholds
from mmclad.deploy.models import TorchModel
from mmclad.errors import InputError, as_input_error, suggestion
from mmclad.files import portable_path, read_json
from mmclad.models.building import ModelBuilder
from mmclad.models.hub.architecture import family_of, import_transformers, plain_architecture
from mmclad.models.hub.detector import class_names
from mmclad.models.weights import NoSuchFile, NotFetched, file_beside, locate, pinned
from mmclad.runs.stored_config import check_imports, read_literal_config

logger = logging.getLogger(__name__)

# What a public model is trained with, unless the recipe chooses otherwise.
BASE = PACKAGED_CONFIGS / '_base_' / 'public.py'
_ZOO = 'mmdet://'
_USUAL_SIZE = (1333, 800)
CPU_SIZE = (1024, 576)  # the largest input that is chosen for a CPU
_COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83, 91)
_Side = Annotated[int, Field(ge=16, le=8192)]


@dataclass(frozen=True)
class PublicModel:
    """A trained detector, before its weights are fetched."""

    config: dict[str, Any]  # the `model` of an experiment
    weights: str
    classes: list[str]
    size: tuple[int, int]  # the longest and the shortest side that it was tested at, or else its fixed width and height
    keeps_ratio: bool
    resize_type: str = 'Resize'
    smooths: bool = False  # as the processors of transformers do when they shrink an image, and OpenCV does not

    @property
    def resize(self) -> dict[str, Any]:
        """The step of a pipeline that scales an image as its makers do."""
        backend = 'pillow' if self.smooths else 'cv2'
        return dict(type=self.resize_type, scale=self.size, keep_ratio=self.keeps_ratio, backend=backend)

    @property
    def trained_classes(self) -> list[str]:
        """Its classes, without the rows that only fill the gaps in COCO's numbering."""
        return trained_classes(distinct_names(self.classes))


class PublicDetector(TorchModel):
    """Weights that are no run's, as they are."""

    def __init__(self, name: str, config: ConfigDict, classes: Sequence[str]) -> None:
        """``config`` has the ``model``, its weights in ``load_from``, and the ``test_pipeline``."""
        self.name = name
        self.classes = distinct_names(classes)
        self._config = read_config(BASE)
        self._config.update(config, methods=[], load_from_classes=self.classes, train_pipeline=config.test_pipeline)
        self._config.update(train_cfg=dict(max_epochs=1), train_dataloader=dict(batch_size=1))
        self._config.update(scenario=dict(classes=self.classes, tasks=[dict(name='base')]))

    @cached_property
    def built_experiment(self) -> Experiment:
        return experiment_of(self._config, BASE)

    def build(self) -> Any:
        return ModelBuilder.of(self.built_experiment).initial()


def open_detector(name: str, suits_machine: bool = False) -> PublicDetector:
    """The detector of a public model at the size that its makers test it at, or that of an export's folder.

    With ``suits_machine``, a public model that takes any size gets at most ``CPU_SIZE`` where there is no GPU.
    """
    folder = portable_path(name)
    if '://' not in name and (folder / 'config.py').is_file() and (folder / 'model.pth').is_file():
        stock = read_literal_config(folder / 'config.py')
        with as_input_error(str(folder / 'config.py')):
            check_imports(stock, folder)
            dataset = stock.test_dataloader.dataset
            config = ConfigDict(model=stock.model, load_from=str(folder / 'model.pth'), test_pipeline=dataset.pipeline)
            detector = PublicDetector(name, config, dataset.metainfo.classes)
    else:
        model = open_public_model(name)
        if suits_machine and model.keeps_ratio and not torch.cuda.is_available():
            model = replace(model, size=(min(max(model.size), CPU_SIZE[0]), min(*model.size, CPU_SIZE[1])))
        pipeline = [dict(type='LoadImageFromFile'), model.resize, dict(type='PackDetInputs')]
        config = ConfigDict(model=model.config, load_from=model.weights, test_pipeline=pipeline)
        detector = PublicDetector(name, config, model.classes)
    if '://' not in name and (folder / THRESHOLDS).is_file():
        detector.shipped = read_thresholds(folder / THRESHOLDS, detector.classes)
    return detector


def trained_classes(classes: Sequence[str]) -> list[str]:
    """COCO numbers its 80 classes up to 90, and models such as DETR have a row for each number."""
    is_like_coco = len(classes) in (91, 92) and classes[1] == 'person' and classes[90] == 'toothbrush'
    return [name for label, name in enumerate(classes) if not (is_like_coco and label in _COCO_GAPS)]


def distinct_names(classes: Sequence[str]) -> list[str]:
    """The names, with a number after any that is used twice. COCO's models may call each unused row "N/A"."""
    uses = Counter(map(normalize_name, classes))
    return [name if uses[normalize_name(name)] == 1 else f'{name} ({label})' for label, name in enumerate(classes)]


class _Processor(BaseModel):
    """The keys of a ``preprocessor_config.json`` that say what the network's input is."""

    size: _Side | dict[str, _Side | None]
    max_size: _Side | None = None  # the longest side, in files from before transformers 4.26
    do_normalize: bool
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    def input_size(self) -> tuple[tuple[int, int], bool]:
        """``size`` and ``keeps_ratio`` of a ``PublicModel``."""
        sides = dict(shortest_edge=self.size) if isinstance(self.size, int) else self.size
        if (width := sides.get('width')) and (height := sides.get('height')):
            return (width, height), False
        longest = sides.get('longest_edge') or sides.get('max_width') or self.max_size or _USUAL_SIZE[0]
        return (longest, sides.get('shortest_edge') or sides.get('max_height') or _USUAL_SIZE[1]), True

    def normalisation(self) -> dict[str, list[float]]:
        """The mean and deviation in units of 8-bit pixels."""
        unit = 1 / self.rescale_factor if self.do_rescale else 1
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return {key: [round(unit * value, 6) for value in values] for key, values in dict(mean=mean, std=std).items()}


def open_public_model(name: str) -> PublicModel:
    """The model that ``hf://owner/name``, ``mmdet://config-name`` or a folder saved by ``transformers`` names."""
    if name.startswith(_ZOO):
        return _from_zoo(name.removeprefix(_ZOO))
    if re.fullmatch(r'hf://[\w.-]+/[\w.-]+(@(refs/pr/\d+|[\w.%-]+))?/?', name):
        return _from_transformers(name.rstrip('/'))
    if '://' not in name and (folder := portable_path(name)).is_dir():
        return _from_transformers(str(folder.absolute()))
    advice = f' Did you mean hf://{name}?' if re.fullmatch(r'\w[\w.-]*/[\w-]+(\.\d[\w.-]*)?', name) else ''
    raise InputError(
        f'With --data, give hf://owner/name, mmdet://config-name or a folder saved by transformers. "{name}" is none '
        f'of those.{advice} A config names its data itself, and `mmclad import` takes a config with a checkpoint.'
    )


def _from_transformers(source: str) -> PublicModel:
    import_transformers()
    file = file_beside(source, 'config.json')
    config = read_json(file)
    weights = pinned(source, file)  # so that all files are of one commit, and the run says which
    with as_input_error(f'The config.json of {source}'):
        try:
            architecture = plain_architecture(config)
            classes = class_names(config)
        except InputError as error:
            raise InputError(f'Cannot use {source}. {error}') from error
        if not all(kind.endswith('ForObjectDetection') for kind in config.get('architectures') or ()):
            raise InputError(f'Cannot use {source}. It is a {config["architectures"][0]}, which is no detector.')
    is_like_detr = family_of(config['model_type']).has_fixed_queries
    usual = dict(size=800 if is_like_detr else dict(width=640, height=640), do_normalize=is_like_detr)
    with as_input_error(f'The preprocessor_config.json of {source}'):
        given = {key: value for key, value in _processor_keys(weights).items() if value is not None}
        processor = _Processor.model_validate(usual | given)
    preprocessor = dict(type='DetDataPreprocessor', bgr_to_rgb=True, pad_size_divisor=1 if is_like_detr else 32)
    model = dict(
        type='HubDetector',
        architecture=architecture,
        num_classes=len(classes),
        data_preprocessor=preprocessor | processor.normalisation(),
    )
    resize_type = 'YolosResize' if config['model_type'] == 'yolos' else 'Resize'
    return PublicModel(model, weights, classes, *processor.input_size(), resize_type, smooths=True)


def _processor_keys(source: str) -> dict[str, Any]:
    """As in ``transformers``, the newer ``processor_config.json`` comes first."""
    for name in ('processor_config.json', 'preprocessor_config.json'):
        try:
            content = read_json(file_beside(source, name))
        except NoSuchFile:
            continue
        except NotFetched:
            if locate(source, download=False):  # offline, a cached model has the files that it was cached with
                continue
            raise
        if keys := content.get('image_processor') if name.startswith('processor') else content:
            return keys
    logger.info('%s comes with no image processor, so its input is the usual one of its kind.', source)
    return {}


@cache
def _zoo(root: Path) -> dict[str, dict[str, Any]]:
    """What MMDetection's index says of each config that has weights. Of several for one config, the first counts."""
    listed = [
        entry
        for metafile in mmengine.load(root / 'model-index.yml')['Import']
        for entry in mmengine.load(root / metafile)['Models']
        if entry.get('Config') and entry.get('Weights')
    ]
    return {Path(entry['Config']).stem: entry for entry in reversed(listed)}


def _from_zoo(name: str) -> PublicModel:
    root = Path(str(files('mmdet')), '.mim')
    entries = _zoo(root)
    if not (entry := entries.get(Path(name).name.removesuffix('.py'))):
        raise InputError(f'MMDetection\'s zoo has no model "{name}". {suggestion(name, entries)}')
    if others := {result['Task'] for result in entry.get('Results') or ()} - {'Object Detection'}:
        raise InputError(f'{_ZOO}{name} is a model for {min(others).lower()}, and mmclad learns boxes only.')
    stock = read_config(root / entry['Config'])
    with as_input_error(f'Cannot use {_ZOO}{name}'):
        import mmdet.datasets  # noqa: F401

        model = stock.model
        dataset = stock.test_dataloader.dataset
        classes = (dataset.get('metainfo') or DATASETS.get(dataset.type).METAINFO)['classes']
        resize: Any = next((step for step in dataset.pipeline if step.type == 'Resize' and step.get('scale')), {})
        keeps_ratio = resize.get('keep_ratio', not resize)
        preprocessor = model.setdefault('data_preprocessor', stock.get('data_preprocessor'))
        preprocessor.pop('batch_augments', None)
        if keeps_ratio:  # some leave the padding to their pipeline
            preprocessor.setdefault('pad_size_divisor', 32)
    return PublicModel(model, entry['Weights'], list(classes), tuple(resize.get('scale', _USUAL_SIZE)), keeps_ratio)
