"""What ``model.json`` says of a graph: how to feed it, and which run it came from."""

from collections.abc import Iterator
from typing import Any

from mmclad import __version__
from mmclad.deploy.onnx.geometry import Geometry
from mmclad.errors import InputError
from mmclad.gate.verdict import Verdict, read_verdict
from mmclad.gate.wording import verdict_notes
from mmclad.runs.folder import RunFolder

MODEL_FORMAT = 1


def describe(folder: RunFolder, geometry: Geometry, thresholds: dict[str, float | None], rule: str) -> dict[str, Any]:
    """All of ``model.json`` that is known before the graph is checked."""
    verdict = read_verdict(folder)
    return dict(
        format=MODEL_FORMAT,
        mmclad=__version__,
        classes=folder.read_results()['classes'],
        width=geometry.size[0],
        height=geometry.size[1],
        frames=dict(
            width=geometry.frame_size[0],
            height=geometry.frame_size[1],
            interpolation=geometry.interpolation,
            library=geometry.library,
        ),
        thresholds=thresholds,
        threshold_rule=rule,
        lineage=list(_lineage(folder)),
        gate=verdict and verdict_summary(verdict),
    )


def verdict_summary(verdict: Verdict) -> dict[str, Any]:
    """A verdict as ``model.json`` has it."""
    return dict(passed=verdict.passed, verdict=verdict.outcome, notes=verdict_notes(verdict))


def _lineage(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The run and then its ancestors. One that is no longer where it was ends the list, and has only its id."""
    wanted: str | None = folder.read_record().id
    seen = set()
    while wanted and wanted not in seen:
        seen.add(wanted)
        try:
            record, results = folder.read_record(), folder.read_results()
            parent = folder.read_experiment(builds=False).settings.parent
        except InputError:
            record = None
        if record is None or record.id != wanted:
            yield dict(id=wanted, name=None, domains=None)
            return
        yield dict(id=wanted, name=folder.path.resolve().name, domains=results['columns'])
        wanted, folder = record.parent, RunFolder(str(parent))
