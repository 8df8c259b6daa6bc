"""A run's fingerprints of every image that it or an ancestor trained on, which keep those out of later check sets."""

import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.errors import InputError
from mmclad.files import atomic_writer, check_format
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore

TRAINED_FORMAT = 1
_FIRST_RUN_FORMAT = 3  # earlier runs stored no fingerprints


@dataclass(frozen=True)
class Trained:
    """The images that a model is known to have been trained on."""

    prints: Fingerprints
    is_whole: bool = True  # and otherwise they are a sample, as of an imported model


def keeps_fingerprints(folder: RunFolder) -> bool:
    """Whether the release that began this run stored fingerprints, and held out whole groups of near-duplicates."""
    return folder.read_record().format >= _FIRST_RUN_FORMAT


def write_trained(folder: RunFolder, row: int, trained: Trained) -> None:
    """Store what a row trained on. That of an update's first row is all that its parent did."""
    _, firsts = np.unique(trained.prints.digests, return_index=True)
    arrays: dict[str, Any] = trained.prints[np.sort(firsts)].arrays
    with atomic_writer(folder.trained_file(row)) as file:
        np.savez(file, format=TRAINED_FORMAT, is_whole=trained.is_whole, **arrays)


def read_trained(folder: RunFolder, classes: list[str], rows: int | None = None) -> Trained:
    """What a run's first ``rows``, or all, trained on. Of a run that stored no fingerprints, the memory is known."""
    if not keeps_fingerprints(folder):
        store = FrameStore(folder.memory, classes)
        frames = [store.frame(record) for records in store.tasks().values() for record in records]
        return Trained(Fingerprints.of(frames), is_whole=False)
    parts = [_read(folder, row) for row in range(len(folder.read_results()['rows']) if rows is None else rows)]
    return Trained(Fingerprints.join([part.prints for part in parts]), all(part.is_whole for part in parts))


def _read(folder: RunFolder, row: int) -> Trained:
    path = folder.trained_file(row)
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = dict(stored)
        check_format(dict(format=int(arrays.pop('format'))), TRAINED_FORMAT, path)
        is_whole = bool(arrays.pop('is_whole'))
        return Trained(Fingerprints(**arrays), is_whole)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f'{path} is missing or damaged ({error}). Restore it.') from error
