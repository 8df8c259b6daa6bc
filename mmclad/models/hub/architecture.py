"""Builds a ``transformers`` detector from plain data, so that the data can neither fetch nor run code."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from mmclad.errors import InputError, as_input_error, listing

_BACKBONES = ('timm_backbone', 'resnet', 'rt_detr_resnet', 'hgnet_v2', 'convnext', 'convnextv2', 'swin')
_NOT_FIELDS = ('model_type', 'out_indices')
# timm reads a name with a colon or a slash as a place to fetch from.
_TIMM_NAME = re.compile(r'\w[\w.-]*')


@dataclass(frozen=True)
class Family:
    """What differs between the kinds. Modules are named as within the ``transformers`` model."""

    processor: str  # the class that prepares its images
    backbone: str
    encoder: str
    between: tuple[str, ...] = ()  # the modules that lead from the backbone into the encoder
    has_background: bool = True  # a softmax with a last row for "no object", and otherwise a sigmoid for each class
    has_fixed_queries: bool = True  # and otherwise each image's queries start from the encoder's best positions
    takes_mask: bool = True


_RT_DETR = Family(
    'RTDetrImageProcessor',
    'model.backbone',
    'model.encoder',
    ('model.encoder_input_proj',),
    has_background=False,
    has_fixed_queries=False,
)
FAMILIES = {
    'detr': Family(
        'DetrImageProcessor', 'model.backbone', 'model.encoder', ('model.input_projection', 'model.position_embedding')
    ),
    'rt_detr': _RT_DETR,
    'rt_detr_v2': _RT_DETR,
    'd_fine': _RT_DETR,
    'yolos': Family('YolosImageProcessor', 'vit.embeddings', 'vit.encoder', takes_mask=False),
}


def family_of(model_type: object) -> Family:
    """The family that a ``model_type`` of ``transformers`` names."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f'Its model_type is {model_type!r}, which is no detector that mmclad knows: {", ".join(FAMILIES)}.'
        )
    return FAMILIES[model_type]


def import_transformers() -> ModuleType:
    """The ``transformers`` package, which is an extra."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("This model needs transformers. In a clone of mmclad, run: pip install '.[hub]'") from error
    return transformers


def plain_architecture(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a ``config.json`` that shape the network.

    The others can name code to import, kernels to download or a backbone to look up, so they are left out.
    """
    family_of(config.get('model_type'))
    kept = _fields_of(config)
    if 'backbone_config' in _field_names(config['model_type']) and (backbone := _backbone_of(config)):
        kept['backbone_config'] = backbone
    return kept


def build_network(architecture: Mapping[str, Any], classes: int) -> Any:
    """The detector with random weights."""
    with quietly() as transformers:
        config = _config(architecture, classes)
        return transformers.AutoModelForObjectDetection.from_config(config, trust_remote_code=False)


def renamed_tensors(network: nn.Module, tensors: Mapping[str, Tensor], classes: int, source: str) -> dict[str, Tensor]:
    """A checkpoint's tensors under the names that ``network`` has. Only ``transformers`` knows its earlier names."""
    with quietly(), as_input_error(f'The weights {source} do not fit the model'):
        config = _config(network.config.to_dict(), classes)  # type: ignore[operator, union-attr]
        loaded, report = type(network).from_pretrained(  # type: ignore[attr-defined]
            None,
            config=config,
            state_dict=dict(tensors),
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if unfit := sorted({*report['missing_keys'], *(key for key, *_ in report['mismatched_keys'])}):
        raise InputError(
            f'The weights {source} do not fit the model: {len(unfit)} tensors are missing or of another shape '
            f'({listing(unfit, 3)}). Name the weights of a whole detector of its architecture.'
        )
    return loaded.state_dict()


def _config(architecture: Mapping[str, Any], classes: int) -> Any:
    fields = plain_architecture(architecture)
    return import_transformers().CONFIG_MAPPING[fields.pop('model_type')](**fields, num_labels=classes)


def _backbone_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    backbone = config.get('backbone_config')
    if not backbone and config.get('backbone'):  # the layout before transformers 5
        if not config.get('use_timm_backbone', config['model_type'] == 'detr'):
            raise InputError(f'Its config only names the backbone {config["backbone"]!r}. Save it with transformers 5.')
        backbone = dict(model_type='timm_backbone', backbone=config['backbone'], out_indices=[1, 2, 3, 4])
        backbone |= dict(output_stride=16 if config.get('dilation') else None) | (config.get('backbone_kwargs') or {})
    if not backbone:
        return None
    if (kind := backbone.get('model_type')) not in _BACKBONES:
        raise InputError(f'Its backbone is of the type {kind!r}. mmclad builds {listing(_BACKBONES)}.')
    if kind == 'timm_backbone' and not _TIMM_NAME.fullmatch(str(backbone.get('backbone'))):
        raise InputError(f"Its backbone {backbone.get('backbone')!r} is not the name of one of timm's architectures.")
    kept = _fields_of(backbone)
    if 'out_indices' not in kept and backbone.get('out_features'):
        kept['out_features'] = list(backbone['out_features'])
    return kept


def _field_names(model_type: str) -> set[str]:
    transformers = import_transformers()
    specific, common = (
        {field.name for field in dataclasses.fields(kind)}
        for kind in (transformers.CONFIG_MAPPING[model_type], transformers.PreTrainedConfig)
    )
    return {name for name in specific - common if not name.startswith('_')}


def _fields_of(config: Mapping[str, Any]) -> dict[str, Any]:
    names = (_field_names(config['model_type']) - {'backbone_config'}).union(_NOT_FIELDS)
    return {key: value for key, value in config.items() if key in names and value is not None}


@contextmanager
def quietly() -> Iterator[ModuleType]:
    """Keep the library's load reports and progress bars off the terminal."""
    transformers = import_transformers()
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    shows_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
