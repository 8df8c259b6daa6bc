"""What ``gate --out`` writes: the verdict for programs, for a pull request, and as a page."""

from pathlib import Path

from mmclad.evaluation.detections import Predicted
from mmclad.files import write_json, write_text
from mmclad.files.outputs import Output
from mmclad.gate.evidence import NEW
from mmclad.gate.judging import Judged
from mmclad.gate.sentences import headlines
from mmclad.report.page import template
from mmclad.report.sections import close_look, gate_section
from mmclad.report.verdicts import verdict_markdown

_JSON = 'gate.json'
_MARKDOWN = 'verdict.md'
_PAGE = 'report.html'


class VerdictFiles:
    """Making it refuses a folder where they would replace a user's files, so that this shows before the work."""

    def __init__(self, folder: Path) -> None:
        self._output = Output(folder, 'mmclad-gate', [_JSON, _MARKDOWN, _PAGE])

    def write(self, judged: Judged, old: str, new: str) -> None:
        """Write all three, for the models of these names."""
        domains = []
        for part in filter(lambda part: any(len(frame.boxes) for frame in part.frames), judged.evidence):
            found = [Predicted(part.frames, boxes) for boxes in (part.parent, part.now)]
            name = part.domain + (' (new)' if part.footage == NEW else '')
            domains.append(close_look(name, [old, new], found, judged.classes, judged.spec))
        gate = gate_section(judged.verdict, headlines(judged.verdict))
        with self._output.writing() as staged:
            write_json(staged / _JSON, judged.verdict.as_json(), indent=1)
            write_text(staged / _MARKDOWN, verdict_markdown(judged.verdict))
            page = template('pair.html').render(title=f'{new} against {old}', shown=gate, domains=domains)
            write_text(staged / _PAGE, page)
