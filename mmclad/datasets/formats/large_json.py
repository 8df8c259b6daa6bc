"""Decodes a JSON file's boxes a batch at a time, into typed records. As dicts, millions of them take gigabytes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from mmclad.files import MAX_JSON_BYTES, read_bytes, read_json

_BATCH_BYTES = 2**17  # few enough for the records to stay in the processor's cache
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,(?=\s*\{)')
_LIST = re.compile(rb'\s*\[(.*)\]\s*', re.DOTALL)
_FIELDS = msgspec.json.Decoder(dict[str, Raw] | list[dict[str, Raw]])
_decode = msgspec.json.Decoder().decode
# What msgspec raises for text that is not JSON, or not of the type that was asked for.
DECODING_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


def read_outline(path: Path) -> Any:
    """Parse a file, but leave COCO's annotations and BDD100K's labels as ``Raw`` text, if it is standard JSON."""
    try:
        return _outline(read_utf8(path))
    except DECODING_ERRORS:
        return read_json(path)  # which takes NaN, or else says where the file is broken


def read_utf8(path: Path) -> bytes:
    """A JSON file's text as UTF-8, without a byte order mark."""
    text = read_bytes(path, MAX_JSON_BYTES)
    return text if (encoding := json.detect_encoding(text)) == 'utf-8' else text.decode(encoding).encode()


def _outline(text: bytes | Raw) -> Any:
    content = _FIELDS.decode(text)
    for fields in content if isinstance(content, list) else [content]:
        kept = ('annotations',) if 'images' in fields else ('labels', 'objects')
        for key, value in fields.items():
            if key not in kept:
                fields[key] = _outline(value) if key == 'frames' else _decode(value)
    return content


def batches(text: bytes | Raw, plain: msgspec.json.Decoder[Any]) -> Iterator[tuple[int, list[Any] | None, bytes]]:
    """Cut a JSON list into shorter ones. Gives each one's first index, its records if all are ``plain``, and its text.

    Raises one of ``DECODING_ERRORS`` unless the text is a JSON list.
    """
    if not (whole := _LIST.fullmatch(view := memoryview(text))):
        raise msgspec.DecodeError('not a list')
    (start, end) = whole.span(1)
    index = 0
    size = _BATCH_BYTES
    while start <= end:
        cut = _BETWEEN_OBJECTS.search(view, start + size, end)
        stop = cut.end() - 1 if cut else end
        batch = b''.join((b'[', view[start:stop], b']'))
        try:
            records, count = _plain_records(batch, plain)
        except msgspec.DecodeError:
            if not cut:
                raise
            size *= 2  # the cut fell inside a record, and left a bracket or a string open
            continue
        yield index, records, batch
        start = stop + 1
        index = index + count
        size = _BATCH_BYTES


def _plain_records(batch: bytes, plain: msgspec.json.Decoder[Any]) -> tuple[list[Any] | None, int]:
    try:
        return (records := plain.decode(batch)), len(records)
    except msgspec.ValidationError:
        return None, len(msgspec.json.decode(batch, type=list[Raw]))
