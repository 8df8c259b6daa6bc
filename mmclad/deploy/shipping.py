"""What every export does, whatever its format: it needs the gate's word, and ships that and the thresholds along."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmclad import __version__
from mmclad.deploy.detectors import detection_experiment, outside
from mmclad.deploy.thresholds import class_thresholds
from mmclad.evaluation.operating_points import BEST_F1, DEFAULT_MIN_SCORE, ThresholdRule
from mmclad.files import read_json, write_bytes, write_json, writing_to
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.gate.clearance import clear
from mmclad.gate.verdict import Verdict, verdict_notes
from mmclad.runs.folder import RunFolder

THRESHOLDS = 'thresholds.json'
EXPORT = 'export.json'
ONNX_GRAPH = 'model.onnx'
ONNX_DESCRIPTION = 'model.json'


class Shipment:
    """A run on its way into a folder. Making it refuses a run that has not passed its gate, unless ``force``."""

    def __init__(self, folder: RunFolder, out: str, rule: str | None = None, force: bool = False) -> None:
        self.folder = folder
        self.experiment = detection_experiment(folder)
        self.place = outside(folder, out, '--out')
        self.clearance = clear(folder, force)
        # The verdict is on the model at the thresholds of the gate's rule.
        self._rule = str(ThresholdRule.parse((self.clearance.threshold_rule or BEST_F1) if rule is None else rule))

    def claim(self, names: Sequence[str]) -> None:
        """Refuse a place that cannot take these files, before the checks, which can take minutes."""
        # Another format's description would pass for that of the new files.
        self._output = Output(self.place, 'mmclad-export', [*names, THRESHOLDS, EXPORT, ONNX_DESCRIPTION])
        nearest = next(path for path in (self.place, *self.place.parents) if path.exists())
        with writing_to(self.place, '--out'), Scratch(nearest):
            pass

    @cached_property
    def thresholds(self) -> dict[str, Any]:
        """Each class's threshold, their rule, and the score at which the gate judges a class that has none."""
        chosen = class_thresholds(self.folder, self._rule)
        return dict(thresholds=chosen, threshold_rule=self._rule, fallback_threshold=DEFAULT_MIN_SCORE)

    @cached_property
    def description(self) -> dict[str, Any]:
        """What every format says of the run."""
        stored = self.clearance.as_json()
        return dict(
            mmclad=__version__,
            classes=self.folder.read_results()['classes'],
            **self.thresholds,
            **{key: stored[key] for key in ('verdict', 'forced', 'replace_thresholds', 'lineage')},
            gate=self.clearance.verdict and verdict_summary(self.clearance.verdict),
        )

    def write(self, files: Mapping[str, bytes | dict[str, Any]]) -> list[Path]:
        """Put the files in the place of an earlier export. One of the same run in the other format stays."""
        with self._output.writing(keep=self._other_format(is_onnx=ONNX_GRAPH in files)) as staged:
            for name, content in files.items():
                if isinstance(content, bytes):
                    write_bytes(staged / name, content)
                else:
                    write_json(staged / name, content, indent=1)
        return [self.place / name for name in files]

    def _other_format(self, is_onnx: bool) -> list[str]:
        names = [file.name for file in self._output.earlier if (file.name in (ONNX_GRAPH, ONNX_DESCRIPTION)) != is_onnx]
        description = EXPORT if is_onnx else ONNX_DESCRIPTION
        is_current = description in names and self.description.items() <= read_json(self.place / description).items()
        return names if is_current else []


def verdict_summary(verdict: Verdict) -> dict[str, Any]:
    """A verdict as an export stores it."""
    return dict(passed=verdict.passed, verdict=verdict.outcome, notes=verdict_notes(verdict))
