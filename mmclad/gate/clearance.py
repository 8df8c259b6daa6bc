"""Holds later commands to the gate's verdict: nothing is shipped or built on unless it passed, or the user insists."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmclad.errors import GateFailed, printable
from mmclad.gate.sentences import failures
from mmclad.gate.verdict import Verdict, read_verdict
from mmclad.runs import migrate
from mmclad.runs.run import FinishedRun

NOT_JUDGED = 'not judged'
NO_UPDATE = 'no update'


@dataclass(frozen=True)
class Clearance:
    """Why a run may be shipped or built on."""

    verdict: Verdict | None
    forced: bool  # it has not passed, and the user insisted
    lineage: list[dict[str, Any]]  # the run, and then its ancestors

    def as_json(self) -> dict[str, Any]:
        """What an export stores."""
        return dict(
            verdict=self.lineage[0]['verdict'],
            forced=self.forced,
            replace_thresholds=bool(self.verdict and self.verdict.replace_thresholds),
            lineage=self.lineage,
        )


def clear(run: FinishedRun, force: bool) -> Clearance:
    """Raise ``GateFailed`` for an update that failed its gate or was never judged, unless the user forces it."""
    verdict = read_verdict(run)
    has_passed = verdict.passed if verdict else not run.is_update
    if not has_passed and not force:
        if verdict:
            cause = f'The update {run.path} failed its gate: {failures(verdict)}. See {run.folder.gate}.'
        else:
            cause = f'The gate never judged the update {run.path}. Judge it with: mmclad gate {run.path}.'
        raise GateFailed(printable(f'{cause} To go on with it all the same, add --force.'))
    return Clearance(verdict, not has_passed, lineage(run))


def lineage(run: FinishedRun) -> list[dict[str, Any]]:
    """An entry for the run, and then one for each ancestor. Exports carry them, so they hold no path."""
    verdict = read_verdict(run)
    entry = dict(
        id=run.record.id,
        name=run.path.resolve().name,
        domains=run.results.columns,
        verdict=verdict.outcome if verdict else (NOT_JUDGED if run.is_update else NO_UPDATE),
        forced=bool(run.settings.gate and run.settings.gate.forced),
        date=run.results.run['date'],
        data=run.data_names,
        images=run.image_count,
        metric=run.results.metric,
        scores=run.results.matrix[-1],
        parent_scores=run.results.matrix[0] if run.is_update else None,
    )
    return [entry, *migrate.ancestors(run, lineage)]


def clearance_text(clearance: Mapping[str, Any]) -> str:
    """The verdict and the lineage that ``Clearance.as_json`` gave, to print."""
    outcome = clearance['verdict']
    sentence = 'It is no update, so it has no verdict' if outcome == NO_UPDATE else f"The gate's verdict: {outcome}"
    entries = ' <- '.join(map(_entry_text, clearance['lineage']))
    text = f'{sentence}{", overruled by --force" * clearance["forced"]}. Lineage: {entries}.'
    if clearance['replace_thresholds']:
        text += ' The thresholds in use must be replaced by those of this run.'
    return printable(text)


def _entry_text(entry: dict[str, Any]) -> str:
    remarks = [] if entry.get('verdict') in (None, NO_UPDATE) else [entry['verdict']]
    remarks += ['built with --force'] if entry.get('forced') else []
    return str(entry.get('name') or entry.get('id')) + (f' ({", ".join(remarks)})' if remarks else '')
