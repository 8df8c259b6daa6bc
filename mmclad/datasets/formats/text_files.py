"""The text files of a data set: rows of labels, lists of images or classes, and YAML."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import yaml

from mmclad.config.names import SplitName, tidy_name
from mmclad.datasets.formats.finder import by_folder, split_named
from mmclad.datasets.images import IMAGE_SUFFIXES
from mmclad.errors import InputError
from mmclad.files import first_bytes, read_text

Parsed = TypeVar('Parsed')

_CLASS_LISTS = ('classes.txt', 'labels.txt')
_NOTES = re.compile(r'(readme|licen[cs]e)\.', re.IGNORECASE)
_NUMBERED = re.compile(r'(\d+)\s*[\s:,=]\s*(\S.*)')
_ROW = re.compile(r'\d+(\s+[-\d.e]+){4}')
# Text that is pasted from a web page has these, and YAML takes them for letters.
_ODD_SPACE = re.compile('[\u00a0\u2000-\u200a\u202f\u205f\u3000]')
_FILES_SAMPLED = 5
_BYTES_SAMPLED = 2**14


def lines_of(path: Path) -> list[str]:
    """The lines of a text file that are neither blank nor comments."""
    return parse_lines(path, str)


def parse_lines(path: Path, parse: Callable[[str], Parsed]) -> list[Parsed]:
    """Parse each line that is neither blank nor a comment. A ValueError is reported with its line."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip()
        if line.strip(',;') and line[0] != '#':  # a spreadsheet writes the separators of an empty row
            try:
                rows.append(parse(line))
            except ValueError as error:
                raise InputError(f'{path}, line {number}: {error}. The line is "{line:.80}".') from error
    return rows


class UniqueKeyLoader(yaml.BaseLoader):
    """Refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := self.construct_scalar(key)) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{name}" is given twice', problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, loader: type[yaml.BaseLoader] = yaml.BaseLoader) -> Any:
    """Parse a YAML file. Every value is text, or the class "no" would be False."""
    try:
        return yaml.load(_ODD_SPACE.sub(' ', read_text(path)), loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f'{path} is not valid YAML: {" ".join(str(error).split())}') from error


def is_class_list(path: Path) -> bool:
    """Whether a file has a name that tools give their list of classes."""
    return path.name.lower() in _CLASS_LISTS or path.name.lower().endswith(('.names', '.labels'))


def read_class_list(path: Path) -> list[str]:
    """The classes in the order of their numbers. A line that may or may not take a number is refused."""
    if not (names := list(map(tidy_name, read_text(path).rstrip().splitlines()))):
        raise InputError(f'{path} is empty. List the classes in it, one on each line.')
    numbered = [_NUMBERED.fullmatch(name) for name in names if name and name[0] != '#']
    by_number = {int(match[1]): match[2] for match in numbered if match}
    if numbered and set(by_number) == set(range(len(numbered))):
        return [by_number[number] for number in range(len(numbered))]
    for number, name in enumerate(names, 1):
        if not name or name[0] == '#':
            raise InputError(
                f'{path}, line {number} is {"a comment" if name else "empty"}. Some tools give such a line a class '
                'number and others skip it, so the classes below it could be off by one. Delete the line if it has '
                'no number, or else write a name on it.'
            )
    return names


def split_lists(files: Iterable[Path]) -> dict[SplitName | None, Path]:
    """Text files such as train.txt. Where there is trainval.txt too, train.txt wins."""
    lists = [file for file in files if file.suffix.lower() == '.txt' and file.stem.isalpha() and split_named(file.stem)]
    lists = [file for file in lists if not _ROW.match(_first_line(file))]  # an image may be called test.jpg
    return {split_named(file.stem): file for file in sorted(lists, key=lambda file: -len(file.stem))}


def is_image_list(path: Path) -> bool:
    """Whether a text file starts with the path of an image."""
    return path.suffix.lower() == '.txt' and Path(_first_line(path)).suffix.lower() in IMAGE_SUFFIXES


def may_hold_rows(path: Path) -> bool:
    """Whether a text file could be an image's labels, by its name."""
    return not (is_class_list(path) or _NOTES.match(path.name) or (path.stem.isalpha() and split_named(path.stem)))


def files_of_rows(texts: Sequence[Path], parse: Callable[[str], object]) -> list[Path]:
    """The text files of each folder in which one of the first few starts with a row that ``parse`` takes."""
    found: list[Path] = []
    for files in by_folder(texts).values():
        starts = filter(None, map(_first_line, filter(may_hold_rows, files)))
        if any(_parses(line, parse) for line in islice(starts, _FILES_SAMPLED)):
            found += filter(may_hold_rows, files)
    return found


def _first_line(path: Path) -> str:
    text = first_bytes(path, _BYTES_SAMPLED).decode('utf-8-sig', errors='ignore')
    lines = map(str.strip, text.replace('\0', '').splitlines())  # also UTF-16
    return next((line for line in lines if line and line[0] != '#'), '')


def _parses(line: str, parse: Callable[[str], object]) -> bool:
    try:
        parse(line)
    except ValueError:
        return False
    return True
