"""Which class names mean the same, which is a kind of which, and so which class a file's category is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError

from mmclad.config.names import normalize_name
from mmclad.config.schema import IGNORE, Section, as_list
from mmclad.datasets.formats.records import id_key
from mmclad.datasets.formats.text_files import UniqueKeyLoader, read_yaml
from mmclad.datasets.frames import DONT_CARE, IGNORED, LEFT_OUT, FrameTable, ImageId
from mmclad.errors import InputError, suggestion
from mmclad.files import check_format, read_bytes

GRAPH_FORMAT = 1
_PACKAGED = Path(__file__).with_suffix('.yaml')
_MAX_BYTES = 2**20


class _ClassEntry(Section):
    """One class of a graph file."""

    is_a: str = ''
    synonyms: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)


class _GraphFile(Section):
    """The content of a graph file."""

    format: int = GRAPH_FORMAT
    classes: dict[str, Annotated[_ClassEntry, BeforeValidator(lambda entry: entry or {})]]


class ClassGraph:
    """Synonyms and is-a links between classes. Letter case, spaces, hyphens and underscores in names do not count."""

    def __init__(self) -> None:
        self._classes: dict[str, str] = {}  # from the key of each name and synonym to the class's name
        self._parents: dict[str, str] = {}

    @classmethod
    def load(cls, extra_yaml: Path | None = None) -> 'ClassGraph':
        """The packaged graph of road classes, extended by a user's file."""
        graph = cls()
        for path in filter(None, (_PACKAGED, extra_yaml)):
            graph._extend(Path(path))
        return graph

    def match(self, names: Sequence[str], known: Sequence[str]) -> dict[str, str]:
        """Pair each name with the known class of the same name, or else with a synonym. No class is used twice."""
        pairs: dict[str, str] = {}
        for form in (normalize_name, _key, self._class_of):
            for name in (name for name in names if name not in pairs):
                free = (other for other in known if form(other) == form(name) and other not in pairs.values())
                if (other := next(free, None)) is not None:
                    pairs[name] = other
        return {name: pairs[name] for name in names if name in pairs}

    def meant(self, name: str, known: Sequence[str]) -> str | None:
        """The known class that a name is a synonym, plural or misspelling of."""
        if same := self.match([name], known):
            return same[name]
        for other in known:
            spellings = {_key(other), *(key for key, kind in self._classes.items() if kind == self._class_of(other))}
            if _key(name) not in self._classes and any(is_slip(_key(name), spelling) for spelling in spellings):
                return other
            if _is_plural(_key(other), _key(name)):
                return other
        return None

    def labels_among(self, names: Sequence[str], known: Sequence[str]) -> np.ndarray:
        """For each name, the label of the known class that it is, or else that it is most nearly a kind of, or -1."""
        matched = self.match(names, known)
        kinds = {self._class_of(other): label for label, other in reversed(list(enumerate(known)))}
        nearest = (next((kinds[kind] for kind in self._lineage(name) if kind in kinds), -1) for name in names)
        pairs = zip(names, nearest, strict=True)
        return np.array([known.index(matched[name]) if name in matched else label for name, label in pairs], np.int64)

    def relatives(self, name: str, known: Sequence[str]) -> list[str]:
        """The known classes that share the nearest ancestor with ``name``. A class counts as an ancestor of itself."""
        families = self.families(known)
        return next((families[ancestor] for ancestor in self._lineage(name) if ancestor in families), [])

    def families(self, names: Sequence[str]) -> dict[str, list[str]]:
        """For each class that some of ``names`` are, or are a kind of, those names."""
        families: dict[str, list[str]] = {}
        for name in names:
            for ancestor in self._lineage(name):
                families.setdefault(ancestor, []).append(name)
        return families

    def _class_of(self, name: str) -> str:
        return self._classes.get(_key(name), _key(name))

    def _lineage(self, name: str) -> Iterator[str]:
        ancestor: str | None = self._class_of(name)
        while ancestor is not None:
            yield ancestor
            ancestor = self._parents.get(ancestor)

    def _extend(self, path: Path) -> None:
        entries = _read_entries(path)
        given: dict[str, str] = {}
        for name, entry in entries.items():
            # An entry under a packaged synonym adds to that class, unless it has a parent: then it stands apart.
            is_apart = entry.is_a and _key(self._class_of(name)) != _key(name)
            target = name if is_apart else self._classes.get(_key(name), name)
            for spelling in filter(_key, (name, *entry.synonyms)):
                if given.setdefault(_key(spelling), name) != name:
                    raise InputError(f'{path}: "{spelling}" names both "{given[_key(spelling)]}" and "{name}".')
                self._classes[_key(spelling)] = target
        for name, entry in entries.items():
            if not entry.is_a:
                continue
            if _key(entry.is_a) not in self._classes:
                advice = suggestion(entry.is_a, set(self._classes.values()))
                raise InputError(f'{path}: "{name}" is_a "{entry.is_a}", which has no entry. {advice}')
            if self._class_of(name) in self._lineage(entry.is_a):
                raise InputError(f'{path}: "{name}" is_a "{entry.is_a}" makes "{name}" a kind of itself.')
            self._parents[self._class_of(name)] = self._class_of(entry.is_a)


def new_labels(table: FrameTable, classes: Sequence[str], class_map: Mapping[str, str | None]) -> np.ndarray:
    """For each of the table's categories, its label among ``classes``, or LEFT_OUT or IGNORED.

    Another name for one of the classes is refused, since only the user knows whether a "bike" is a bicycle.
    """
    by_name = {normalize_name(name): label for label, name in enumerate(classes)}
    targets = {IGNORE: IGNORED} | by_name
    mapped = {normalize_name(old): targets.get(normalize_name(new or ''), LEFT_OUT) for old, new in class_map.items()}
    known = {DONT_CARE: IGNORED} | by_name | mapped
    for label, name in enumerate(table.classes):
        meant = None if normalize_name(name) in known else _meant(name, tuple(classes))
        if meant and _has_boxes(table, label):
            raise InputError(
                f'The labels have boxes of "{name}", which seems to be the class "{meant}". Left out, its objects '
                f'would count as background. If it is that class, add --map "{name}={meant}". If not, drop it with '
                f'--map "{name}=". In a config, use scenario.class_map.'
            )
    return np.array([known.get(normalize_name(name), LEFT_OUT) for name in table.classes], np.int64)


def category_ids(table: FrameTable, labels: np.ndarray, classes: int) -> list[ImageId]:
    """The table's id for each class, given its ``new_labels``. A class that it lacks gets an unused id."""
    known: dict[int, ImageId] = {}
    for index, label in enumerate(labels.tolist()):
        # Roboflow lists an unused category first, which may have the name of a class.
        if label >= 0 and (label not in known or not _has_boxes(table, table.category_ids.index(known[label]))):
            known[label] = table.category_ids[index]
    taken = set(map(id_key, table.category_ids))
    unused = (id_ for id_ in count(1) if str(id_) not in taken)
    return [known[label] if label in known else next(unused) for label in range(classes)]


def is_slip(first: str, second: str) -> bool:
    """Whether two words differ as a plural or a slip of the keys does. Short words differ as little on purpose."""
    short, long = sorted((first, second), key=len)
    if _is_plural(long, short):
        return True
    if len(short) < 4 or len(long) > len(short) + 1 or short[0] != long[0]:
        return False
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if not long[at : at + 1].isalpha():  # "camera1" is not "camera2"
        return False
    if len(short) < len(long):
        return short[at:] == long[at + 1 :]
    is_swapped = short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]
    return is_swapped or (len(short) > 6 and at < len(short) - 1 and short[at + 1 :] == long[at + 1 :])


@cache
def _packaged_graph() -> ClassGraph:
    return ClassGraph.load()


@lru_cache(maxsize=4096)
def _meant(name: str, classes: tuple[str, ...]) -> str | None:
    return _packaged_graph().meant(name, classes)


def _has_boxes(table: FrameTable, label: int) -> bool:
    return any(label in frame.labels for frame in table.frames)


def _is_plural(word: str, singular: str) -> bool:
    return len(singular) > 2 and word in (f'{singular}s', f'{singular}es', f'{singular.removesuffix("y")}ies')


def _key(name: str) -> str:
    return re.sub(r'[\s_-]+', '', normalize_name(name))


def _read_entries(path: Path) -> dict[str, _ClassEntry]:
    read_bytes(path, _MAX_BYTES)  # refuses a larger file, which would take long to parse
    content = read_yaml(path, UniqueKeyLoader)
    if isinstance(content, dict) and str(content.get('format')).isdecimal():
        check_format(dict(format=int(content['format'])), GRAPH_FORMAT, path)
    try:
        return _GraphFile.model_validate(content).classes
    except ValidationError as error:
        first = error.errors()[0]
        place = '.'.join(map(str, first['loc']))
        cause = 'expected keys with values.' if first['type'] in ('model_type', 'dict_type') else first['msg']
        message = ': '.join(filter(None, (str(path), place, cause.removeprefix('Value error, '))))
        raise InputError(f'{message} An example: classes: {{forklift: {{is_a: vehicle}}}}') from error
