"""What reading a scenario repaired, left out or found odd. It is said once, when all splits are read."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmclad.datasets.frames import Frame
from mmclad.errors import listing

logger = logging.getLogger(__name__)


@dataclass
class Findings:
    """Counts of what reading repaired, left out or found odd."""

    repairs: Counter[str] = field(default_factory=Counter)
    unknown_classes: Counter[str] = field(default_factory=Counter)
    empty_frames: int = 0
    count_mismatches: list[str] = field(default_factory=list)
    unreadable: dict[Path, None] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def note_unreadable(self, frames: Sequence[Frame]) -> None:
        """Note the frames whose image is there and could not be measured."""
        for frame in frames:
            if not (frame.is_measured and frame.size) and frame.path.is_file():
                self.unreadable[frame.path] = None

    def warn(self) -> None:
        """Log one warning for each kind of finding."""
        for remark in dict.fromkeys(self.remarks):
            logger.warning('%s', remark)
        if self.unreadable:
            logger.warning(
                '%d images cannot be read, and training would stop: %s.',
                len(self.unreadable),
                listing(self.unreadable, 3),
            )
        if self.repairs['clipped'] or self.repairs['dropped']:
            logger.warning(
                'Boxes repaired: %d clipped to their frame, and %d dropped as empty or outside it.',
                self.repairs['clipped'],
                self.repairs['dropped'],
            )
        if self.repairs['copies']:
            logger.warning('Left out %d copies of boxes that an image has more than once.', self.repairs['copies'])
        if unknown := +self.unknown_classes:
            logger.warning(
                'Left out %d boxes of classes that the model lacks: %s. To learn them as another class, use --map or '
                'scenario.class_map.',
                unknown.total(),
                listing(f'{name} ({count})' for name, count in unknown.most_common()),
            )
        if self.empty_frames:
            logger.warning(
                '%d images have no boxes, and count as having no objects. If they are unlabelled, use --drop-empty or '
                'scenario.drop_empty.',
                self.empty_frames,
            )
        if self.count_mismatches:
            logger.warning(
                'The image counts differ from the published ones, so scores do not compare with published scores: %s.',
                '; '.join(self.count_mismatches),
            )
