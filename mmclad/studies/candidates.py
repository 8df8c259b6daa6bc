"""Works out what a sweep compares: each config at each point of ``--grid``, with each seed and order of tasks."""

import copy
import hashlib
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from mmclad.config.experiment import Experiment, experiment_of, find_config, load_experiment
from mmclad.config.options import parse_options
from mmclad.errors import InputError

logger = logging.getLogger(__name__)
_FIXED_KEYS = ('seed', 'work_dir', 'first_task_from', 'limit', 'evaluation')
_ORDER = 'scenario.order'
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)
MAX_RUNS = 10_000
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Repeat:
    """What the runs of one candidate differ in. The tables average over it."""

    seed: int
    order: tuple[str, ...] = ()  # of the tasks, if not the config's

    @property
    def name(self) -> str:
        """What a run's folder is called."""
        return _file_name(f'seed{self.seed}-{",".join(self.order)}'.removesuffix('-'))

    @property
    def options(self) -> dict[str, list[str]]:
        """The config keys that it sets, beside the seed."""
        return {_ORDER: list(self.order)} if self.order else {}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A config with one value for each key of the grid. It is run once for each of its repeats."""

    config: str  # as the user named it
    repeats: Sequence[Repeat]
    values: dict[str, str]
    options: list[str]  # all the words for --cfg-options, with those values
    experiment: Experiment
    recipe: str  # the config's folder and name, as in clad_d/best

    @property
    def name(self) -> str:
        """What the tables call it."""
        return ', '.join([self.config.removesuffix('.py'), *_words(self.values)])

    @property
    def folder(self) -> Path:
        """Where its runs are, within the sweep's folder. That depends on no other candidate, so a sweep can grow."""
        return Path(_file_name(self.recipe.replace('/', '_')), _file_name(','.join(sorted(_words(self.values)))))

    def experiment_for(self, repeat: Repeat, split: str) -> Experiment:
        """The experiment of one of its runs."""
        options = {'seed': repeat.seed, 'evaluation.split': split, **repeat.options}
        return experiment_of(copy.deepcopy(self.experiment.config), Path(self.config), options)


def parse_grid(words: Sequence[str]) -> dict[str, list[str]]:
    """Turn ``KEY=A,B`` words into each key's values. A comma within brackets or quotes belongs to its value."""
    grid: dict[str, list[str]] = {}
    for word in words:
        key, _, text = (part.strip() for part in word.partition('='))
        values = list(_split(text))
        if not key or not all(values):
            raise InputError(f'--grid takes KEY=A,B with no empty value, and got "{word}".')
        if key.partition('.')[0] in _FIXED_KEYS:
            raise InputError(f'--grid cannot vary {key}, since its runs are scored alike. Seeds go in --seeds.')
        grid[key] = list(dict.fromkeys([*grid.get(key, ()), *values]))
    return grid


def list_repeats(seeds: Sequence[int], orders: Sequence[str | Sequence[str]], keys: Collection[str]) -> list[Repeat]:
    """Each seed with each order, which is a list of tasks or their names with commas. ``keys`` are set otherwise."""
    if orders and _ORDER in keys:
        raise InputError(f'--orders sets {_ORDER}. Leave out one of them.')
    listed = [order.split(',') if isinstance(order, str) else order for order in orders]
    distinct = list(dict.fromkeys(tuple(name.strip() for name in order) for order in listed))
    if len(set(map(frozenset, distinct))) > 1:
        raise InputError('All --orders must have the same tasks, as in --orders city,night night,city.')
    return [Repeat(seed, order) for seed in dict.fromkeys(seeds) for order in distinct or [()]]


def list_candidates(
    configs: Sequence[tuple[str, Sequence[Repeat]]], options: Sequence[str], grid: Mapping[str, Sequence[str]]
) -> list[list[Candidate]]:
    """Each config's candidates. A config leaves out the keys that it does not have, as a baseline lacks a method's."""
    count = sum(len(repeats) for _, repeats in configs) * math.prod(map(len, grid.values()))
    if count > MAX_RUNS:
        raise InputError(f'That is {count:,} runs, and a sweep takes up to {MAX_RUNS:,}. Make the grid smaller.')
    plain = [_plain_candidate(config, repeats, options) for config, repeats in configs]
    by_folder: dict[Path, Candidate] = {}
    for candidate in plain:
        if (other := by_folder.setdefault(candidate.folder, candidate)) is not candidate:
            raise InputError(f'{other.config} and {candidate.config} would share a folder. Leave out or rename one.')
    grids: list[dict[str, Sequence[str]]] = [{} for _ in configs]
    for key, values in grid.items():
        refusals = [_refusal(candidate, key, values) for candidate in plain]
        if all(refusals):
            raise InputError(str(refusals[0]).replace('--cfg-options', '--grid'))
        for candidate, own_grid, refusal in zip(plain, grids, refusals, strict=True):
            if refusal:
                cause = refusal.rpartition(f'{key}: ')[2]
                logger.warning('%s runs without %s of the grid. %s', candidate.config, key, cause)
            else:
                own_grid[key] = values
    return [
        [_with_values(base, dict(zip(own_grid, values, strict=True))) for values in product(*own_grid.values())]
        for base, own_grid in zip(plain, grids, strict=True)
    ]


def _split(text: str) -> Iterator[str]:
    depth = 0
    value = ''
    for token in _TOKEN.findall(text):
        depth += (token in '([{') - (token in ')]}')
        if token == ',' and not depth:
            yield value.strip()
            value = ''
        else:
            value += token
    yield value.strip()


def _plain_candidate(config: str, repeats: Sequence[Repeat], options: Sequence[str]) -> Candidate:
    path = find_config(config).resolve()
    experiment = load_experiment(config, parse_options(options))
    return Candidate(config, repeats, {}, list(options), experiment, f'{path.parent.name}/{path.stem}')


def _with_values(plain: Candidate, values: dict[str, str]) -> Candidate:
    words = [*plain.options, *_words(values)]
    return replace(plain, values=values, options=words, experiment=load_experiment(plain.config, parse_options(words)))


def _refusal(plain: Candidate, key: str, values: Sequence[str]) -> str | None:
    """Why a config takes none of a key's values."""
    for value in values:
        try:
            _with_values(plain, {key: value})
            return None
        except InputError as error:
            refusal = str(error)
    return refusal


def _words(values: Mapping[str, str]) -> list[str]:
    return [f'{key}={value}' for key, value in values.items()]


def _file_name(text: str) -> str:
    """The text if it is safe as a file's name, and otherwise what is left of it, with a hash that keeps it apart."""
    safe = re.sub(r'[^\w.,=+-]+|^[.-]', '_', text, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == text else f'{safe}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}'
