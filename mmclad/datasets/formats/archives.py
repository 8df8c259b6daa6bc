"""Unpacks the zip files that labelling tools export."""

import shutil
import zipfile
import zlib
from pathlib import Path

from mmclad.errors import InputError
from mmclad.files import sha256
from mmclad.files.scratch import Scratch, archive_folder, cache_folder


def is_archive(path: Path) -> bool:
    """Whether a path names a zip file."""
    return path.suffix.lower() == '.zip' and path.is_file()


def unpacked(archive: Path) -> Path:
    """The folder with an archive's files, until the command ends. It is named by their content, so resumes find it."""
    cache = cache_folder('archives')
    name = sha256(archive)[:32]
    try:
        if (folder := archive_folder(name)).is_dir():
            return folder
        with zipfile.ZipFile(archive) as opened, Scratch(cache) as scratch:
            if sum(member.file_size for member in opened.infolist()) > shutil.disk_usage(cache).free / 2:
                raise OSError('it would take over half of the free space')
            opened.extractall(scratch)
            scratch.rename(folder)
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        if not (cache / name).is_dir():  # another rank may have been quicker
            raise InputError(
                f'Cannot unpack {archive} into {cache}: {error}. Export it again, or unpack it and name the folder.'
            ) from error
    return cache / name
