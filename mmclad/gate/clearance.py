"""Holds later commands to the gate's verdict: nothing is shipped or built on unless it passed, or the user insists."""

from dataclasses import dataclass
from typing import Any

from mmclad.errors import InputError, MmcladError, listing, printable
from mmclad.gate.verdict import Verdict, read_verdict, verdict_notes
from mmclad.runs.folder import RunFolder

NOT_JUDGED = 'not judged'
NO_UPDATE = 'no update'


class GateFailed(MmcladError):
    """An update lost more than its limits allow, or was never judged."""

    exit_status = 3


@dataclass(frozen=True)
class Clearance:
    """Why a run may be shipped or built on."""

    verdict: Verdict | None
    forced: bool  # it has not passed, and the user insisted
    lineage: list[dict[str, Any]]  # the run, and then its ancestors

    @property
    def threshold_rule(self) -> str | None:
        """The rule for the thresholds at which the gate judged the run."""
        return self.verdict.thresholds.rule if self.verdict and self.verdict.thresholds else None

    @property
    def summary(self) -> str:
        """The verdict and the lineage, to print."""
        outcome = self.lineage[0]['verdict']
        sentence = 'It is no update, so it has no verdict' if outcome == NO_UPDATE else f"The gate's verdict: {outcome}"
        lineage = ' <- '.join(map(_entry_text, self.lineage))
        text = f'{sentence}{", overruled by --force" * self.forced}. Lineage: {lineage}.'
        if self.verdict and self.verdict.replace_thresholds:
            text += ' The thresholds in use must be replaced by those of this run.'
        return printable(text)

    def as_json(self) -> dict[str, Any]:
        """What an export stores."""
        return dict(
            verdict=self.lineage[0]['verdict'],
            forced=self.forced,
            replace_thresholds=bool(self.verdict and self.verdict.replace_thresholds),
            notes=verdict_notes(self.verdict) if self.verdict else [],
            lineage=self.lineage,
        )


def clear(folder: RunFolder, force: bool) -> Clearance:
    """Raise ``GateFailed`` for an update that failed its gate or was never judged, unless the user forces it."""
    folder.read_results()
    verdict = read_verdict(folder)
    has_passed = verdict.passed if verdict else not folder.read_record().parent
    if not has_passed and not force:
        if verdict:
            subjects = listing(line.subject for line in verdict.failed_lines)
            cause = f'The update {folder.path} failed its gate: {subjects} fell too far. See {folder.gate}.'
        else:
            cause = f'The gate never judged the update {folder.path}. Repeat its command with --resume.'
        raise GateFailed(printable(f'{cause} To go on with it all the same, add --force.'))
    return Clearance(verdict, not has_passed, _lineage(folder))


def enforce(verdict: Verdict, folder: RunFolder) -> None:
    """Raise ``GateFailed`` unless the verdict that was just reached is a pass."""
    if failed := verdict.failed_lines:
        subjects = listing(line.subject for line in failed)
        raise GateFailed(printable(f'The gate failed: {subjects} fell too far. The run is kept; see {folder.gate}.'))


def _lineage(folder: RunFolder) -> list[dict[str, Any]]:
    """An update stores its ancestors. One before format 3 does not, so they are looked for where they were."""
    entries: list[dict[str, Any]] = []
    wanted: str | None = folder.read_record().id
    while wanted and wanted not in (entry['id'] for entry in entries):
        try:
            record = folder.read_record()
            results = folder.read_results()
            settings = folder.read_experiment(builds=False).settings
            verdict = read_verdict(folder)
        except InputError:
            if not entries:
                raise
            record = None
        if record is None or record.id != wanted:
            return [*entries, dict(id=wanted, name=None, domains=None, verdict=None, forced=False)]
        outcome = verdict.outcome if verdict else (NOT_JUDGED if record.parent else NO_UPDATE)
        entry = dict(id=wanted, name=folder.path.resolve().name, domains=results['columns'], verdict=outcome)
        entries.append(dict(entry, forced=bool(settings.gate and settings.gate.forced)))
        if settings.gate and settings.gate.ancestors:
            return [*entries, *settings.gate.ancestors]
        wanted = record.parent
        folder = RunFolder(str(settings.parent))
    return entries


def _entry_text(entry: dict[str, Any]) -> str:
    remarks = [] if entry.get('verdict') in (None, NO_UPDATE) else [entry['verdict']]
    remarks += ['built with --force'] if entry.get('forced') else []
    return str(entry.get('name') or entry.get('id')) + (f' ({", ".join(remarks)})' if remarks else '')
