"""The one rule for what commands write: replace only what mmclad wrote, and leave no stale output beside new.

Beside its output a command keeps a manifest, with the hash of each file. A file that is not listed, or whose hash has
changed, is the user's. New output is made in a scratch folder, and takes the place of the old only once it is whole.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mmclad.errors import InputError, listing
from mmclad.files import check_format, read_json, sha256, write_text, writing_to
from mmclad.files.scratch import Scratch, remove_abandoned

MANIFEST_FORMAT = 1

# The hashes that each file may have, by its path within the folder. It has two while it is being replaced.
_Hashes = dict[str, list[str]]


class Output:
    """The files that one command owns in a folder. Making it refuses a place where they would destroy a user's.

    Args:
        folder: Where the files go. It may hold anything else.
        owner: Names the manifest, so that several commands can share the folder.
        names: The files and folders that will be written, as far as they are known before the work.
        flag: The flag that chose the place, for messages.
        is_ours: Recognises an unchanged file of mmclad's where there is no manifest, as in an older release's output.
    """

    def __init__(
        self,
        folder: Path,
        owner: str,
        names: Sequence[str] = (),
        flag: str = '--out',
        is_ours: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self.folder = folder
        self._manifest = folder / f'{owner}.manifest'
        self._names = names
        self._flag = flag
        self._is_ours = is_ours
        with writing_to(folder, flag):
            self.earlier = [folder / name for name in self._replaceable({})]

    @contextmanager
    def writing(self, keep: Collection[str] = ()) -> Iterator[Path]:
        """Gives an empty folder, whose files replace the earlier output if the block ends well.

        ``keep`` is looked at only then. It names the earlier files that are still current.
        """
        with writing_to(self.folder, self._flag):
            made = [place for place in (self.folder, *self.folder.parents) if not place.exists()]
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                remove_abandoned(self.folder)
                with Scratch(self.folder) as scratch:
                    (scratch / 'files').mkdir()
                    yield scratch / 'files'
                    self._publish(scratch, keep)
            finally:
                _remove_empty(made)

    def _publish(self, scratch: Path, keep: Collection[str]) -> None:
        staged = scratch / 'files'
        new = {path.relative_to(staged).as_posix(): [sha256(path)] for path in _files_in(staged)}
        old = self._replaceable(new)
        kept = {name: old[name] for name in keep if name in old and name not in new}
        # All that needs room is written first. With both hashes listed, a rerun mends a stop at any later point.
        _write_manifest(scratch / 'manifest', kept | new)
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        _write_manifest(self._manifest, {name: old.get(name, []) + new.get(name, []) for name in old | new})
        for name in old.keys() - kept.keys():
            (self.folder / name).unlink()
        # A config or an index is small, and so is never there without the weights or images that it names.
        for name in sorted(new, key=lambda name: (name.count('/'), (staged / name).stat().st_size), reverse=True):
            shutil.move(staged / name, self.folder / name)
        (scratch / 'manifest').replace(self._manifest)
        emptied = {self.folder / parent for name in old for parent in Path(name).parents[:-1]}
        _remove_empty(sorted(emptied, reverse=True))

    def _replaceable(self, new: _Hashes) -> _Hashes:
        """The files of the earlier output. Refuses if one of them was changed, or a file of the user is in the way."""
        has_manifest = os.path.lexists(self._manifest)
        listed = self._read_manifest() if has_manifest else {}
        claimed = [path for name in self._names for path in _files_in(self.folder / name)]
        names = dict.fromkeys([*(path.relative_to(self.folder).as_posix() for path in claimed), *listed, *new])
        ours: _Hashes = {}
        theirs = []
        for name in names:
            if not os.path.lexists(path := self.folder / name):
                continue
            digest = sha256(path) if path.is_file() and not path.is_symlink() else None
            is_known = digest in (*listed.get(name, ()), *new.get(name, ()))
            if digest and (is_known or (not has_manifest and self._is_ours(path))):
                ours[name] = [digest]
            else:
                theirs.append(name)
        if theirs:
            raise InputError(
                f'{self.folder} already has {listing(theirs, 5)}, which mmclad did not write or someone has changed. '
                f'Move that away, or choose another {self._flag}.'
            )
        return ours

    def _read_manifest(self) -> _Hashes:
        content = read_json(self._manifest)
        check_format(content, MANIFEST_FORMAT, self._manifest)
        files = content.get('files')
        if not isinstance(files, dict) or not all(map(_is_entry, files.items())):
            raise InputError(f'{self._manifest} was not written by mmclad. Choose another {self._flag}.')
        return files


def _is_entry(entry: tuple[str, object]) -> bool:
    """A manifest may come from someone else, so it must name nothing outside its folder."""
    name, hashes = entry
    return isinstance(hashes, list) and not Path(name).is_absolute() and '..' not in Path(name).parts


def _write_manifest(path: Path, files: _Hashes) -> None:
    # In ASCII, since a file's name need not be valid text.
    write_text(path, json.dumps(dict(format=MANIFEST_FORMAT, files=files), indent=1, sort_keys=True) + '\n')


def _files_in(path: Path) -> list[Path]:
    """The file itself, or those below a folder but for what file managers leave there."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob('*') if not file.is_dir() and file.name not in ('.DS_Store', 'Thumbs.db'))


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
