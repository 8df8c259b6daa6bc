"""Reads JSON files of many records, whose values people write in several ways."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from mmclad.config.names import normalize_name
from mmclad.errors import InputError
from mmclad.files import MAX_JSON_BYTES, read_bytes, read_json

# What msgspec raises for text that is not standard JSON in UTF-8, or not of the type that was asked for.
DECODING_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_FIELDS = msgspec.json.Decoder(dict[str, Raw] | list[dict[str, Raw]])
_RECORDS_AT_ONCE = 4096
# Tools fill a score column with these where a person drew the box.
_PLACEHOLDER_SCORES = frozenset((1, 0, -1, 100))
_NESTED = frozenset((dict, list, Raw))


def decode_json(path: Path, decode: Callable[[bytes], Any] = msgspec.json.decode) -> Any:
    """Parse a file that may be large."""
    try:
        return decode(read_bytes(path, MAX_JSON_BYTES))
    except DECODING_ERRORS:
        return read_json(path)  # which takes NaN and a byte order mark, or else says where the file is broken


def read_outline(path: Path) -> Any:
    """Parse a file, but leave its boxes as ``Raw`` text where it can. As dicts, millions of them take gigabytes."""
    return decode_json(path, _outline)


def _outline(text: bytes | Raw) -> Any:
    content = _FIELDS.decode(text)
    for fields in content if isinstance(content, list) else [content]:
        is_coco = 'images' in fields
        for key, value in fields.items():
            if is_coco and key == 'annotations':
                fields[key] = msgspec.json.decode(value, type=list[Raw])  # type: ignore[assignment]
            elif key == 'frames':
                fields[key] = _outline(value)
            elif is_coco or key not in ('labels', 'objects'):  # BDD100K's boxes
                fields[key] = msgspec.json.decode(value)
    return content


class Records:
    """A list of JSON objects, read by column. An error names the file, the record and the key."""

    def __init__(self, records: Any, path: Path, name: str, first: int = 0) -> None:
        """``first`` is the index of the first record, if they are a part of the file's list."""
        if not isinstance(records, list) or set(map(type, records)) - {dict}:
            raise InputError(f'{path}: "{name}" must be a list of objects.')
        self.records: list[dict[str, Any]] = records
        self._name = f'{path}: {name}'
        self._first = first

    @classmethod
    def in_batches(cls, records: Any, path: Path, name: str) -> Iterator['Records']:
        """A list of an outline, parsed a part at a time. An empty list gives one empty part."""
        if not (isinstance(records, list) and records and isinstance(records[0], Raw)):
            yield cls(records, path, name)
            return
        for first in range(0, len(records), _RECORDS_AT_ONCE):
            yield cls(list(map(_parsed, records[first : first + _RECORDS_AT_ONCE])), path, name, first)

    def place(self, index: int) -> str:
        """Where a record stands, for a message."""
        return f'{self._name}[{self._first + index}]'

    @cached_property
    def keys(self) -> set[str]:
        """The keys that any record has. Readers skip a pass over millions of records for a key that none has."""
        return set(chain.from_iterable(self.records))

    @cached_property
    def attribute_keys(self) -> set[str]:
        """The keys that any record has in its ``attributes`` object."""
        nested = map(dict.get, self.records, repeat('attributes')) if 'attributes' in self.keys else ()
        return set(chain.from_iterable(fields for fields in nested if isinstance(fields, dict)))

    def column(self, key: str) -> list[Any]:
        """Every record's value of a key that none may lack."""
        values = list(map(dict.get, self.records, repeat(key)))
        if None in values:
            raise InputError(f'{self.place(values.index(None))} has no "{key}".')
        return values

    def numbers(self, key: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        """A column as an array of finite numbers, each value of the given shape."""
        values = self.column(key)
        array = finite_array(values, (len(values), *shape)) if values else np.empty((0, *shape))
        if array is None:
            index = next(index for index, value in enumerate(values) if finite_array(value, shape) is None)
            wanted = f'{shape[0]} numbers' if shape else 'a number'
            raise InputError(f'{self.place(index)}: "{key}" must be {wanted}, and is {values[index]!r:.80}.')
        return array

    def positions(self) -> dict[str, int]:
        """Where each id stands in the list."""
        positions: dict[str, int] = {}
        for index, id_ in enumerate(self.column('id')):
            if positions.setdefault(id_key(id_), index) != index:
                raise InputError(f'{self.place(index)} repeats the id {id_}. Give each record a different id.')
        return positions

    def references(self, key: str, positions: Mapping[str, int], target: str) -> np.ndarray:
        """The position of the record that each one's ``key`` points to."""
        ids = self.column(key)
        hashable = ids if set(map(type, ids)) <= {int, str} else list(map(id_key, ids))
        known = {id_: positions.get(id_key(id_), -1) for id_ in set(hashable)}
        found = np.fromiter(map(known.__getitem__, hashable), np.int64, len(ids))
        if (found < 0).any():
            index = int(found.argmin())
            raise InputError(f'{self.place(index)} has the {key} {ids[index]!r}, which is not among {target}.')
        return found


def _parsed(text: Raw) -> Any:
    try:
        return msgspec.json.decode(text)
    except DECODING_ERRORS:  # a note in Latin-1, or a number too large for a float
        return json.loads(bytes(text).decode(errors='replace'))


def id_key(id_: Any) -> str:
    """Makes 7, 7.0 and "7" the same id."""
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_).strip()


def finite_array(values: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """The values as an array, or None unless they are finite numbers of this shape."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.shape == shape and np.isfinite(array).all() else None


def is_set(flag: Any) -> bool:
    """Whether a flag is on, be it written as 1, true or "1"."""
    return bool(flag) and normalize_name(flag) in ('1', '1.0', 'true')


def is_detector_score(score: Any) -> bool:
    """Whether a box's score says that a model made the box."""
    try:
        return score is not None and float(score) not in _PLACEHOLDER_SCORES
    except (TypeError, ValueError, OverflowError):
        return False


def image_size(fields: Any, subject: str) -> tuple[int, int] | None:
    """The width and height that a record gives, if it gives them. ``subject`` names the image in an error."""
    try:
        width = round(float(fields.get('width') or 0))
        height = round(float(fields.get('height') or 0))
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f'The width and height of {subject} must be numbers.') from error
    return (width, height) if width > 0 and height > 0 else None


def image_attributes(image: Mapping[str, Any]) -> dict[str, Any]:
    """The plain fields of an image record and of its ``attributes`` object."""
    nested = image.get('attributes')
    fields = {**nested, **image} if isinstance(nested, dict) else image
    return {normalize_name(key): value for key, value in fields.items() if type(value) not in _NESTED}
