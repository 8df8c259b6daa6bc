"""``--check-data``: labelled images that the user supplies for a run's check sets, or in their place."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmclad.config.schema import Settings, SplitSpec, TaskSpec, normalize_name
from mmclad.datasets.checks import check_empty_frames, check_images
from mmclad.datasets.footage import Footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import covering_sample, hold_out, hold_out_each_class
from mmclad.datasets.near_duplicates import unseen_frames
from mmclad.datasets.scenario import Scenario
from mmclad.errors import InputError, suggestion
from mmclad.files import atomic_writer, portable_path
from mmclad.files.scratch import command_folder
from mmclad.runs.check_sets import CheckImage, CheckSet, Provenance, Trained
from mmclad.runs.frame_store import check_stored_images, name_of_content, stored_name
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)


def check_sets_with_images(
    run: FinishedRun,
    settings: Settings,
    adds_images: bool = False,
    is_quiet: bool = False,
    only: Collection[str] | None = None,
    trained: Trained | None = None,
) -> list[CheckSet]:
    """A run's check sets, or those of the normalized names in ``only``. ``check.data`` supplies images that it lacks.

    With ``adds_images``, supplied images join them, unless the run has trained on those, or they are among ``trained``.
    """
    supplied = {normalize_name(name): path for name, path in settings.check.data.items()}
    check_domain_names(run, supplied)
    reader = _Reader(run, settings, adds_images, is_quiet, trained)
    return [
        reader.read(stored, supplied.get(normalize_name(stored.name)))
        for stored in run.check_sets
        if only is None or normalize_name(stored.name) in only
    ]


def check_domain_names(run: FinishedRun, names: Collection[str]) -> None:
    """Refuse check data for a domain that the run lacks."""
    for name in set(map(normalize_name, names)) - set(map(normalize_name, run.domains)):
        raise InputError(f'There is check data for "{name}", which {run.path} lacks. {suggestion(name, run.domains)}')


def supplied_frames(settings: Settings, task: TaskSpec, is_quiet: bool = False) -> list[Frame]:
    """The frames of a task's val split, read as a run's own labels are. Its parent's own predictions are left out."""
    scenario = Scenario(settings.scenario.model_copy(update=dict(tasks=[task], order=None, val=None)))
    (split,) = scenario.splits('val')
    check_images([split])
    check_empty_frames(scenario, [split])
    if not is_quiet:
        scenario.note_unused_files()
        scenario.warn_of_findings()
    return labelled_by_a_person(split.frames, settings)


def labelled_by_a_person(frames: Sequence[Frame], settings: Settings) -> list[Frame]:
    """The frames but those whose labels an update has found to be its parent's own predictions."""
    predicted = set(settings.gate.model_labelled if settings.gate else ())
    return [frame for frame in frames if not predicted or stored_name(frame.path) not in predicted]


@dataclass(frozen=True)
class _Reader:
    """Puts a check set together from a run's folder and from supplied footage."""

    run: FinishedRun
    settings: Settings
    adds_images: bool
    is_quiet: bool
    trained: Trained | None

    def read(self, stored: CheckSet, supplied: str | None) -> CheckSet:
        """The check set of one of the run's domains."""
        name = stored.name
        if supplied is None:
            if not stored.has_images:
                raise InputError(
                    f'{self.run.path} keeps no images of "{name}". Supply them with --check-data {name}=PATH.'
                )
            check_stored_images(stored.frames)
            return stored
        task = TaskSpec(name=name, val=SplitSpec(ann_file=supplied), classes=self.run.classes)
        try:
            frames = supplied_frames(self.settings, task, self.is_quiet)
        except InputError:
            if stored.is_labelled or not (found := self._found_in_footage(stored, supplied)).images:
                raise
            return found
        if not stored.is_labelled:  # labels judge better than what an earlier model found
            stored = CheckSet(name, [], Provenance(self.run.classes))
        offered = {stored_name(frame.path): frame for frame in frames}
        images = []
        for image in stored.images:
            if frame := offered.get(image.frame.path.name):
                images.append(replace(image, frame=frame))
            elif image.frame.path.is_file():
                check_stored_images([image.frame])
                images.append(image)
        return self._completed(replace(stored, images=images), supplied, list(offered.values()), len(stored.images))

    def _found_in_footage(self, stored: CheckSet, supplied: str) -> CheckSet:
        """The unlabelled check images that are among some footage."""
        path = portable_path(self.settings.scenario.data_root) / portable_path(supplied)
        wanted = {image.frame.path.name: image for image in stored.images}
        folder = command_folder('check images')
        found = {}
        with suppress(InputError):  # then it is no footage, and the fault in its labels is the better message
            for still in Footage([path]):
                content = still.content()
                if (name := name_of_content(content, Path(still.name).suffix)) in wanted:
                    with atomic_writer(folder / name) as file:
                        file.write(content)
                    found[name] = replace(wanted[name], frame=replace(wanted[name].frame, path=folder / name))
        return replace(stored, images=[found[name] for name in wanted if name in found])

    def _completed(self, check: CheckSet, path: str, offered: list[Frame], earlier: int) -> CheckSet:
        name = check.name
        found = len(check.images)
        added = self._further_frames(check.frames, offered) if self.adds_images or not found else []
        if not found and not added:
            raise InputError(f'The model was trained on all images in {path}. Supply other footage of "{name}".')
        if earlier and not found:
            self._say(f'{path} has none of the earlier check images of "{name}", so losses are counted from now on.')
        elif found < earlier:
            self._say(f'{path} has only {found} of the {earlier} check images of "{name}".')
        if found and added:
            self._say(f'{len(added)} images of {path} join the check set of "{name}".')
        return replace(check, images=[*check.images, *map(CheckImage, added)])

    def _further_frames(self, present: list[Frame], offered: list[Frame]) -> list[Frame]:
        """Supplied frames that give the classes what they lack, and then fill the set. None was trained on."""
        classes = len(self.run.classes)
        trained = self.trained or self.run.trained
        earlier = set(present).intersection(offered)
        if earlier and not trained.is_whole:
            fraction = self.settings.scenario.hold_out or 1
            _, held = hold_out_each_class(*hold_out(offered, fraction), fraction, classes)
            if earlier <= set(held):  # the check set was split off this footage, so the rest of it was trained on
                offered = held
        others = unseen_frames([frame for frame in offered if frame not in earlier], trained.prints)
        return covering_sample(others, self.settings.check.size, classes, beside=present)

    def _say(self, message: str) -> None:
        if not self.is_quiet:
            logger.info('%s', message)
