"""A run's lineage as one table, which the terminal and the page share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmclad.errors import listing, printable
from mmclad.gate.clearance import NO_UPDATE
from mmclad.report.tables import table
from mmclad.results import Cell

Entry = Mapping[str, Any]

_TEXT_HEADER = ('version', 'date', 'data', 'verdict')
_MOST_DATA_NAMES = 3


@dataclass(frozen=True)
class History:
    """A row for each version, the oldest first."""

    caption: str
    header: list[str]
    rows: list[list[Cell]]
    text_columns: int = len(_TEXT_HEADER)

    @classmethod
    def of(cls, lineage: Sequence[Entry]) -> 'History':
        """The table of the entries that ``lineage`` gave."""
        versions = list(reversed(lineage))
        children = [*versions[1:], None]
        domains = list(dict.fromkeys(domain for version in versions for domain in version['domains'] or ()))
        rows = [_row(version, child, domains) for version, child in zip(versions, children, strict=True)]
        return cls(_caption(versions), [*_TEXT_HEADER, 'images', *domains], rows)

    def as_text(self) -> str:
        """The table for the terminal, under its caption."""
        return f'{printable(self.caption)}\n{table(self.header, self.rows, self.text_columns)}'


def _caption(versions: Sequence[Entry]) -> str:
    known = [version for version in versions if version['metric']]
    metric = known[-1]['metric']
    others = [f'{version["metric"]} for {version["name"]}' for version in known if version['metric'] != metric]
    subject = f'{metric} (but {listing(others)})' if others else metric
    if len(versions) == 1:
        return f'{subject} on each domain.'
    return (
        f'{subject} on each domain. Versions may be scored on different images: see mmclad compare. '
        'A score in brackets was measured by the next update.'
    )


def _row(version: Entry, child: Entry | None, domains: Sequence[str]) -> list[Cell]:
    own = _by_domain(version, 'scores')
    measured_later = _by_domain(child, 'parent_scores') if child else {}
    bracketed = {domain: f'({score:.1f})' for domain, score in measured_later.items()}
    scores = [own.get(domain, bracketed.get(domain)) for domain in domains]
    day = version['date'] and version['date'].partition('T')[0]
    data = listing(version['data'], _MOST_DATA_NAMES) if version['data'] else None
    return [version['name'] or version['id'], day, data, _verdict(version), version['images'], *scores]


def _by_domain(version: Entry, key: str) -> dict[str, float]:
    pairs = zip(version['domains'] or (), version[key] or (), strict=False)
    return {domain: score for domain, score in pairs if score is not None}


def _verdict(version: Entry) -> str | None:
    if version['verdict'] in (None, NO_UPDATE):
        return None
    return version['verdict'] + (', built with --force' if version['forced'] else '')
