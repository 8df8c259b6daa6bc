"""Finds or fetches weight files, and reads them without running anything that they hold."""

import hashlib
import logging
import pickle
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlparse
from urllib.request import urlopen

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from mmengine.runner.checkpoint import get_external_models, get_torchvision_models
from torch import Tensor, nn

from mmclad.errors import InputError, suggestion
from mmclad.files import atomic_writer, check_format, portable_path

logger = logging.getLogger(__name__)

MODEL_FORMAT = 1
_BOOKKEEPING = (
    'builtins.getattr',
    'mmengine.config.config.ConfigDict',
    'mmengine.logging.history_buffer.HistoryBuffer',
    *(f'mmengine.logging.history_buffer.HistoryBuffer.{name}' for name in ('current', 'max', 'mean', 'min')),
    *(f'numpy.{core}.multiarray.{name}' for core in ('core', '_core') for name in ('_reconstruct', 'scalar')),
    'numpy.dtype',
    'numpy.ndarray',
)
_HUB = 'hf://'
_HUB_FILE = 'model.safetensors'
_HUB_ADDRESS = re.compile(r'hf://([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?')
_MODEL_ZOOS = {'torchvision': get_torchvision_models, 'open-mmlab': get_external_models}
# A node without a route to the internet may drop packets and never answer.
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Weights:
    """The tensors of a weights file, with its class names if it has them."""

    source: str
    tensors: dict[str, Tensor]
    classes: list[str] | None = None


class NoSuchFile(InputError):
    """A folder or a Hub repository is there, and lacks the file."""


class NotFetched(InputError):
    """A file is not on this machine, and its server cannot be reached."""


@dataclass(frozen=True)
class HubAddress:
    """The parts of ``hf://owner/name[@revision][/file]``."""

    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, source: str) -> 'HubAddress':
        """Read an address. A slash in a branch's name is written %2F, as in the Hub's own addresses."""
        if not (found := _HUB_ADDRESS.fullmatch(source)):
            raise InputError(f'The Hub has no model {source}. Give hf://owner/name, or hf://owner/name@revision.')
        return cls(found[1], found[2] and unquote(found[2]), found[3] or None)

    def __str__(self) -> str:
        revision = f'@{quote(self.revision, safe="")}' if self.revision else ''
        return _HUB + self.repository + revision + (f'/{self.file}' if self.file else '')


def fetch_weights(source: str) -> Weights:
    """Read weights from any source that ``locate`` takes."""
    path = locate(source)
    assert path is not None
    return read_weights(path, source)


def read_weights(path: Path, source: str | None = None) -> Weights:
    """Read a safetensors file, a bare state dict, or a checkpoint of MMEngine, timm or mmclad."""
    source = source or str(path)
    content: Any
    try:
        if path.suffix.lower() == '.safetensors':
            content = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals([(_Inert, name) for name in _BOOKKEEPING]):
                content = torch.load(path, map_location='cpu', weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r'GLOBAL ([\w.]+)', str(error))):
            raise InputError(
                f'{source} holds the Python object {found[1]}, which is not safe to load. Save its state_dict alone.'
            ) from error
        raise InputError(
            f'{path} is damaged or is no weights file ({type(error).__name__}). Fetch it again.'
        ) from error

    content = content if isinstance(content, Mapping) else {}
    state = next((content[key] for key in ('state_dict', 'model') if isinstance(content.get(key), Mapping)), content)
    tensors = {str(key).removeprefix('module.'): value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise InputError(f'{source} holds no weights.')
    meta = content['meta'] if isinstance(content.get('meta'), Mapping) else {}
    if 'mmclad' in meta:
        check_format(meta, MODEL_FORMAT, path)
    dataset = meta['dataset_meta'] if isinstance(meta.get('dataset_meta'), Mapping) else meta
    classes = dataset.get('classes') or dataset.get('CLASSES')
    return Weights(source, tensors, list(classes) if isinstance(classes, list | tuple) else None)


def cpu_state(module: nn.Module) -> dict[str, Tensor]:
    """A module's state dict, with its tensors on the CPU."""
    state = module.state_dict()  # changed in place, since it carries the modules' versions as an attribute
    state.update({key: value.cpu() for key, value in state.items()})
    return state


def locate(source: str, download: bool = True) -> Path | None:
    """The local file for ``hf://owner/name[@revision][/file]``, a URL, a model zoo's name, a file or a model's folder.

    None if it would have to be downloaded and ``download`` is off.
    """
    scheme, separator, name = source.partition('://')
    if not separator:
        path = portable_path(source)
        if not (path := path / _HUB_FILE if path.is_dir() else path).is_file():
            raise InputError(f'The weights file {path} does not exist.')
        return path
    if source.startswith(_HUB):
        return _from_hub(source, download)
    if scheme in _MODEL_ZOOS:
        urls = _MODEL_ZOOS[scheme]()
        if name not in urls:
            raise InputError(f'There are no weights called {source}. {suggestion(name, urls)}')
        return _from_url(urls[name], download)
    if scheme in ('http', 'https'):
        return _from_url(source, download)
    raise InputError(f'Cannot read weights from {source}. Give hf://owner/name, an http(s) URL or a file.')


def file_beside(source: str, name: str) -> Path:
    """Another file of the Hub repository or the folder that has these weights."""
    if source.startswith(_HUB):
        path = locate(str(replace(HubAddress.parse(source), file=name)))
        assert path is not None
        return path
    place = portable_path(source)
    if not (path := (place if place.is_dir() else place.parent) / name).is_file():
        raise NoSuchFile(f'{path.parent} has no {name}, so it is no model that transformers saved.')
    return path


def pinned(source: str, file: Path | None = None) -> str:
    """A Hub address with the commit that ``file`` is of, or else the cached weights. Other sources stay as they are."""
    if not source.startswith(_HUB) or not (file := file or locate(source, download=False)):
        return source
    address = HubAddress.parse(source)
    commit = next(parent.name for parent in file.parents if parent.parent.name == 'snapshots')
    return str(replace(address, revision=commit))


class _Inert:
    """Stands in for the bookkeeping that MMEngine pickles beside the weights."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _from_hub(source: str, download: bool) -> Path | None:
    address = HubAddress.parse(source)
    repository = address.repository
    file = address.file or _HUB_FILE
    revision = address.revision
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if not download:
            return Path(cached) if isinstance(cached, str) else None
        if not isinstance(cached, str):
            # The download would retry for minutes where there is no network, so ask once first.
            url = huggingface_hub.hf_hub_url(repository, file, revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
            logger.info('Downloading %s', source)
        # It asks whether a branch has moved, and takes the cached file if it gets no answer.
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except RevisionNotFoundError as error:
        raise InputError(f'{_HUB}{repository} has no branch, tag or commit "{revision}".') from error
    except GatedRepoError as error:
        raise InputError(
            f'{_HUB}{repository} is gated. Accept its terms on its page of the Hub, then log in with `hf auth login`.'
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise InputError(
            f'The Hub has no model {_HUB}{repository}. Check the name, or log in with `hf auth login` if it is private.'
        ) from error
    except EntryNotFoundError as error:
        if not isinstance(error, LocalEntryNotFoundError):  # that one means no connection
            raise NoSuchFile(f'{_HUB}{repository} has no file {file}.') from error
        raise _not_fetched(source, huggingface_hub.constants.HF_HUB_CACHE, error) from error
    except Exception as error:  # its HTTP client, and so its exceptions, differ between releases
        if getattr(getattr(error, 'response', None), 'status_code', None) == HTTPStatus.NOT_FOUND:
            # A mirror does not say whether it lacks the model or the file.
            raise NoSuchFile(f'The Hub has no file {file} for {_HUB}{repository}. Check the name.') from error
        raise _not_fetched(source, huggingface_hub.constants.HF_HUB_CACHE, error) from error


def _from_url(url: str, download: bool) -> Path | None:
    name = Path(urlparse(url).path).name
    # A name with a hash in it is shared with torch's and MMEngine's own downloads. `model.pth` could be anyone's.
    if not torch.hub.HASH_REGEX.search(name):
        name = f'{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name}'
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    if path.is_file():
        return path
    if not download:
        return None
    try:
        with urlopen(url, timeout=_PATIENCE_SECONDS) as response, atomic_writer(path) as file:
            logger.info('Downloading %s', url)
            shutil.copyfileobj(response, file)
            if response.length:
                raise ConnectionError(f'the connection closed {response.length} bytes early')
    except (OSError, HTTPException, ValueError) as error:
        raise _not_fetched(url, str(path.parent), error) from error
    return path


def _not_fetched(source: str, cache: str, error: Exception) -> NotFetched:
    reason = str(error).strip().partition('\n')[0] or type(error).__name__
    return NotFetched(
        f'{source} is not on this machine, and could not be fetched ({reason}). Check the name and the network. Or run '
        f'this command or `mmclad doctor CONFIG --fetch` on a machine with internet access and share or copy {cache}, '
        'or name a local file or folder.'
    )
