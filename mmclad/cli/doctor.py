"""``mmclad doctor``. Each check gives a line about what it found, or raises with what to fix."""

import platform
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module, metadata
from typing import Any

from mmclad.classification.crops import check_frames
from mmclad.classification.stream import Stream
from mmclad.cli.flags import CONFIG_HELP, add_config_flags
from mmclad.compat import OPENCV_ADVICE, lacks_desktop_library
from mmclad.compat.extension import uses_stand_in
from mmclad.config.experiment import Experiment, load_experiment
from mmclad.datasets.checks import check_images, check_no_leak
from mmclad.datasets.scenario import Scenario
from mmclad.errors import InputError, MmcladError

_PACKAGES = ('mmclad', 'torch', 'torchvision', 'numpy', 'cv2', 'mmengine', 'mmcv', 'mmdet', 'timm')
_ADVICE = 'docs/install.md has versions that work together.'
_GPU_ADVICE = 'Set tuning.gpu=False.'


def declare_doctor(parser: ArgumentParser) -> None:
    """The arguments of ``doctor``."""
    parser.add_argument('config', nargs='?', help=f'also check {CONFIG_HELP}')
    add_config_flags(parser)
    parser.add_argument(
        '--fetch', action='store_true', help="download the config's weights, for nodes that are offline"
    )
    parser.add_argument('--gpu', action='store_true', help="also compare the GPU's fast path with the plain one")


def run_doctor(
    config: str | None, cfg_options: dict[str, Any] | None, data_root: str | None, fetch: bool, gpu: bool
) -> int:
    """Show versions, devices and the ops back end, and what to fix."""
    if config is None and (fetch or data_root or cfg_options):
        raise InputError('--fetch, --data-root and --cfg-options need a CONFIG.')
    checks: dict[str, Callable[[], str]] = dict(python=platform.python_version)
    checks |= {name: partial(_version, name) for name in _PACKAGES}
    checks |= dict(ops=_ops, devices=_devices)
    if config:
        experiment = load_experiment(
            config, (cfg_options or {}) | ({'scenario.data_root': data_root} if data_root else {})
        )
        checks |= dict(model=partial(_model, experiment), weights=partial(_weights, experiment, fetch))
        # The machine that fetches weights need not have the data.
        if data_root or not fetch:
            checks['data'] = partial(_data, experiment)
    problems = sum(not _report(name, check) for name, check in checks.items())
    if gpu:
        problems += _self_test() if _report('gpu', _gpu) else 1
    print(f'{problems} to fix.' if problems else 'All is well.')
    return InputError.exit_status if problems else 0


def _self_test() -> int:
    import torch

    from mmclad.selftest import self_test

    return sum(not _report(name, check, _GPU_ADVICE) for name, check in self_test(torch.device('cuda')))


def _report(name: str, check: Callable[[], str], advice: str = _ADVICE) -> bool:
    try:
        print(f'{name:12} {check()}', flush=True)
    except MmcladError as error:
        print(f'{name:12} FIX: {error}')
    except Exception as error:
        advice = OPENCV_ADVICE if isinstance(error, ImportError) and lacks_desktop_library(error) else advice
        print(f'{name:12} FIX: {type(error).__name__}: {error}. {advice}')
    else:
        return True
    return False


def _version(package: str) -> str:
    return str(import_module(package).__version__)


def _ops() -> str:
    import torch
    from mmcv.ops import nms, roi_align

    installed = {name.replace('_', '-') for name in metadata.packages_distributions().get('mmcv', ())}
    if {'mmcv', 'mmcv-lite'} <= installed:
        raise InputError('mmcv and mmcv-lite share one folder. Uninstall both, then install one of them.')
    for device in ('cpu', 'cuda') if torch.cuda.is_available() else ('cpu',):
        boxes = torch.tensor([[0.0, 0.0, 0.0, 4.0, 4.0]], device=device)
        nms(boxes[:, 1:].contiguous(), torch.ones(1, device=device), 0.5)
        roi_align(torch.ones(1, 1, 8, 8, device=device), boxes, 2)
    return 'torchvision, standing in for compiled mmcv' if uses_stand_in() else 'compiled mmcv'


def _devices() -> str:
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    found = ', '.join(f'{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)' for gpu in gpus) or 'no GPU'
    return f'{found}; {torch.get_num_threads()} CPU threads'


def _gpu() -> str:
    import torch

    if torch.cuda.is_available():
        return f'the self-test runs on {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}'
    remedy = 'Check nvidia-smi and CUDA_VISIBLE_DEVICES.' if torch.version.cuda else 'This torch is built without CUDA.'
    raise InputError(f'torch finds no GPU, so the self-test did not run. {remedy}')


def _model(experiment: Experiment) -> str:
    with _trainer(experiment) as trainer:
        model = trainer.builder.architecture()
    return f'{type(model).__name__}, {sum(tensor.numel() for tensor in model.parameters()) / 1e6:.1f} M parameters'


def _weights(experiment: Experiment, fetch: bool) -> str:
    from mmclad.models.weights import locate

    with _trainer(experiment) as trainer:
        files = {source: locate(source, download=fetch) for source in trainer.builder.weight_sources()}
        if absent := [source for source, path in files.items() if path is None]:
            return f'{", ".join(absent)} will be downloaded when training starts; --fetch does it now'
        trainer.builder.initial()
    return ', '.join(f'{source} fits, and is at {path}' for source, path in files.items()) or 'none are named'


def _trainer(experiment: Experiment) -> AbstractContextManager[Any]:
    from mmclad.engine.distributed import Ranks
    from mmclad.jobs import open_trainer

    return open_trainer(experiment, Ranks('none'))


def _data(experiment: Experiment) -> str:
    if experiment.settings.stream:
        stream = Stream(experiment.settings)
        crops = [crop for task in stream.tasks for crop in stream.segment(task)]
        check_frames([*crops, *stream.held_out(experiment.settings.evaluation.split)])
        return f'{len(stream.tasks)} segments, {len(crops)} samples in {stream.root}'
    scenario = Scenario(experiment.settings.scenario)
    splits = scenario.all_splits()
    check_no_leak(splits)
    check_images(splits)
    scenario.warn_of_findings()
    return f'{len(scenario.tasks)} tasks, {sum(len(split.frames) for split in splits)} images in {scenario.root}'
