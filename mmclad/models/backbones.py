"""The backbones of timm and ``transformers``, as MMDetection backbones."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional

from mmclad.errors import InputError, listing, suggestion
from mmclad.files import read_json
from mmclad.logs import silenced
from mmclad.models.class_layers import fix_statistics
from mmclad.models.hub.architecture import import_transformers, quietly
from mmclad.models.weights import file_beside
from mmclad.registry import MODELS

# Buffers that a model has only where they apply. Without them, one that an earlier release trained stays as it was.
OPTIONAL_BUFFERS = ('input_affine', 'shifts_all_windows')

# A plain ViT's image is resized so that a patch covers this many of its pixels, as anchors need a power of two.
_PLAIN_STRIDE = 16


class _Layout(NamedTuple):
    """Where a family of models keeps its parts."""

    embeddings: str
    stages: str
    unused: tuple[str, ...]  # parameters that only classification or pretraining needs
    is_plain: bool  # all its stages have one resolution


_VIT = _Layout('embeddings', 'encoder.layer', ('embeddings.mask_token',), is_plain=True)
_LAYOUTS = dict(
    swin=_Layout('swin.embeddings', 'swin.encoder.layers', ('swin.layernorm.',), is_plain=False),
    dinov2=_VIT,
    dinov2_with_registers=_VIT,
)


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Wraps a timm model as a backbone.

    Args:
        model_name: timm's name, with or without a tag such as ``.a1_in1k``.
        pretrained: Whether mmclad loads timm's weights for that name. ``init_cfg`` can name others.
        out_indices: Which of timm's feature maps to give. None gives the vector that its classifier would take.
        norm_eval: Keep BatchNorm's statistics as they are, as is usual with the small batches of detection.
        model_args: Passed on to ``timm.create_model``.
    """

    input_affine: Tensor | None  # from the detector's normalised colours to those of timm's weights, as a 3 x 4 matrix
    shifts_all_windows: Tensor | None

    def __init__(
        self,
        model_name: str,
        pretrained: bool = True,
        out_indices: Sequence[int] | None = (-4, -3, -2, -1),
        norm_eval: bool = True,
        model_args: Mapping[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_indices = tuple(out_indices or ())
        self.norm_eval = norm_eval
        is_swin = model_name.startswith(('swin_', 'swinv2_')) and '_cr_' not in model_name
        any_size = dict(strict_img_size=False) if is_swin else {}
        outputs = dict(features_only=True, out_indices=self.out_indices) if out_indices else dict(num_classes=0)
        arguments: dict[str, Any] = {**any_size, **outputs, **(model_args or {})}
        self._create = partial(timm.create_model, model_name, **arguments)
        self.model = self._create()
        self._channels_last = getattr(self.model, 'output_fmt', None) == 'NHWC'
        self._name = model_name
        # timm's Swin does not shift where one window covers a map of its training size. A detector's maps are larger.
        blocks: list[Any] = [block for block in self.model.modules() if any(getattr(block, 'target_shift_size', ()))]
        self._unshifted = [
            block for block in blocks if out_indices and block.dynamic_mask and not any(block.shift_size)
        ]
        self.register_buffer('input_affine', None)
        self.register_buffer('shifts_all_windows', None)
        self._shift_windows(True)

    def _shift_windows(self, is_on: bool) -> None:
        self.shifts_all_windows = next(self.parameters()).new_ones(()) if is_on and self._unshifted else None
        for block in self._unshifted:
            block.shift_size = tuple(side // 2 * is_on for side in block.window_size)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        self._shift_windows(f'{prefix}shifts_all_windows' in state)
        self.input_affine = next(self.parameters()).new_zeros(3, 4) if f'{prefix}input_affine' in state else None
        super()._load_from_state_dict(state, prefix, *args)

    def fit_input(self, preprocessor: nn.Module, source: str) -> None:
        """Convert what a detector's preprocessor gives to the RGB, mean and deviation of timm's weights."""
        theirs = timm.get_pretrained_cfg(timm_name(source) or self._name)
        if theirs is None:
            return
        mean = torch.as_tensor(getattr(preprocessor, 'mean', 0.0)).flatten().expand(3) / 255
        std = torch.as_tensor(getattr(preprocessor, 'std', 1.0)).flatten().expand(3) / 255
        to_pixels = torch.cat([std.diag(), mean[:, None]], dim=1)
        affine = to_pixels if preprocessor._channel_conversion else to_pixels.flip(0)  # images are loaded as BGR
        affine[:, 3] -= torch.tensor(theirs.mean)
        affine /= torch.tensor(theirs.std)[:, None]
        self.input_affine = None if affine.allclose(torch.eye(3, 4), atol=1e-4) else affine

    def init_weights(self) -> None:
        """Do nothing: timm has set the weights, and MMEngine must not call timm's methods of this name."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.input_affine is not None:
            images = nn.functional.conv2d(images, self.input_affine[:, :3, None, None], self.input_affine[:, 3])
        if not self.out_indices:
            return (self.model(images),)
        return tuple(level.permute(0, 3, 1, 2) if self._channels_last else level for level in self.model(images))

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        if self.norm_eval:
            fix_statistics(self)
        return self

    def from_classifier(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename a classifier's tensors to this module's names, by letting timm load them."""
        # Some models skip missing tensors silently. Those stay random, so loading twice shows which to leave out.
        with silenced('timm.models._builder'):  # it would warn that the classifier's head is not used
            first, second = (
                self._create(pretrained=True, pretrained_cfg_overlay=dict(state_dict=dict(tensors))).state_dict()
                for _ in range(2)
            )
        renamed = {f'model.{key}': value for key, value in first.items() if torch.equal(value, second[key])}
        return renamed | dict(self.named_buffers(recurse=False))


@MODELS.register_module()
class HubBackbone(BaseModule):
    """Wraps a backbone of ``transformers``: Swin (Liu et al., 2021) or DINOv2 (Oquab et al., 2023).

    Args:
        model_name: ``hf://owner/name``, or a folder saved by ``transformers``.
        pretrained: Whether mmclad loads that model's weights. ``init_cfg`` can name others.
        out_indices: Which stages' maps to give, from 0. By default all of Swin's, and the last block of a ViT.
        frozen_stages: The embeddings and this many stages (blocks, in a ViT) do not learn. With -1 all do.
        architecture: Values that replace those of its ``config.json``. With ``model_type``, that file is not read.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool = True,
        out_indices: Sequence[int] | None = None,
        frozen_stages: int = -1,
        architecture: Mapping[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        transformers = import_transformers()
        config = transformers.AutoConfig.for_model(**full_architecture(model_name, architecture))
        layout = _LAYOUTS[config.model_type]
        self._layout = layout
        indices = range(len(config.stage_names) - 1)  # transformers counts the embeddings as a stage
        default = indices[-1:] if layout.is_plain else indices
        self.out_indices = tuple(sorted(indices[index] for index in out_indices or default))
        config.out_indices = [index + 1 for index in self.out_indices]
        self.model = transformers.AutoBackbone.from_config(config)

        stages = list(self.model.get_submodule(layout.stages))
        self._frozen = [self.model.get_submodule(layout.embeddings), *stages][: frozen_stages + 1]
        for module in self._frozen:
            module.requires_grad_(False)
        # DDP waits for the gradient of every parameter that can learn, so those that get none must not.
        last = self.out_indices[-1]
        later = (f'{layout.stages}.{index}.' for index in indices[last + 1 :])
        unused = (*layout.unused, f'{layout.stages}.{last}.downsample.', *later)
        for name, parameter in self.model.named_parameters():
            if name.startswith(unused):
                parameter.requires_grad_(False)

    def init_weights(self) -> None:
        """Do nothing: ``transformers`` has set the weights, and MMEngine must not call its methods of this name."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self._layout.is_plain:
            height, width = images.shape[2:]
            images = functional.pad(images, (0, -width % _PLAIN_STRIDE, 0, -height % _PLAIN_STRIDE))
            size = [side // _PLAIN_STRIDE * self.model.config.patch_size for side in images.shape[2:]]
            images = functional.interpolate(images, size, mode='bilinear')
        return tuple(self.model(images).feature_maps)

    def train(self, mode: bool = True) -> 'HubBackbone':
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def from_classifier(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename a published model's tensors to this module's names, by letting ``transformers`` load them."""
        with quietly():
            loaded, report = type(self.model).from_pretrained(
                None,
                config=self.model.config,
                state_dict=dict(tensors),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,
            )
        # What does not fit is passed on as it is, so that the caller's check names it.
        state = {key: value for key, value in loaded.state_dict().items() if key not in report['missing_keys']}
        state |= {key: Tensor(*shape) for key, shape, _ in report['mismatched_keys']}
        prefix = '' if loaded.base_model is not loaded else f'{loaded.base_model_prefix}.'
        state |= {key.removeprefix(prefix): Tensor() for key in report['unexpected_keys']}
        return {f'model.{key}': value for key, value in state.items()}


def timm_name(source: str) -> str | None:
    """The model and tag that an address of timm's weights names, if timm knows them."""
    found = re.match(r'hf://timm/([^/@]+)', source)
    return found[1] if found and found[1] in timm.list_pretrained() else None


def hub_source(model_name: str) -> str:
    """The ``hf://`` address of timm's weights for a model."""
    config = timm.get_pretrained_cfg(model_name)
    if config is None or not config.hf_hub_id:
        raise ValueError(f'timm has no weights for {model_name}. Check the name, or set pretrained=False')
    return f'hf://{config.hf_hub_id}' + (f'/{config.hf_hub_filename}' if config.hf_hub_filename else '')


def full_architecture(model_name: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A model's architecture as plain data, from which it can be built without its files."""
    given = dict(given or {})
    published = {}
    if 'model_type' not in given:
        published = read_json(file_beside(model_name, 'config.json'))
    model_type = (published | given).get('model_type')
    if model_type not in _LAYOUTS:
        raise InputError(f'{model_name} is a {model_type}. HubBackbone takes {listing(_LAYOUTS)}; try TimmBackbone.')
    transformers = import_transformers()
    # The keys that all models share are left out, since some of them make transformers fetch and run code.
    keys = transformers.AutoConfig.for_model(model_type).to_dict().keys() - transformers.PreTrainedConfig().to_dict()
    keys -= {'out_features', 'out_indices', 'stage_names'}
    for key in given.keys() - keys - {'model_type'}:
        raise InputError(f'The architecture of {model_name} has no key "{key}". {suggestion(key, keys)}')
    return dict(model_type=model_type) | {key: value for key, value in published.items() if key in keys} | given
