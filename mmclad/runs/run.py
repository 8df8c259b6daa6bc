"""A finished run, opened. Each of its files is read when it is first needed, and once."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import count, takewhile
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.experiment import Experiment
from mmclad.config.schema import EvaluationSpec, Settings
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections, Predicted
from mmclad.files import portable_path, sha256
from mmclad.results import Results
from mmclad.runs.check_sets import CheckSet, Provenance, Trained, read_check_set, read_trained
from mmclad.runs.folder import RunFolder, RunRecord
from mmclad.runs.frame_store import FrameStore
from mmclad.runs.results import read_truth


class FinishedRun:
    """What a finished run has stored. Opening it executes nothing, and imports no torch."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.results = Results(self.folder.read_results())
        self.classes = self.results.classes

    @cached_property
    def record(self) -> RunRecord:
        """Its ``run.json``."""
        return self.folder.read_record()

    @cached_property
    def stored_experiment(self) -> Experiment:
        """Its config, to look at. Nothing may be built from it, since it may name modules that are not allowed."""
        return self.folder.read_experiment(builds=False)

    @property
    def settings(self) -> Settings:
        """The keys of its config that mmclad reads itself."""
        return self.stored_experiment.settings

    def experiment(self, options: Mapping[str, Any] | None = None) -> Experiment:
        """Its config to build from, with dotted keys changed. It is refused if it needs an import without consent."""
        return self.folder.read_experiment(options)

    @property
    def is_detection(self) -> bool:
        """Whether it trained a detector, and no classifier."""
        return self.results.track == 'detection'

    @property
    def is_update(self) -> bool:
        """Whether it was built on another run."""
        return bool(self.results.run['parent'])

    def find_parent(self) -> 'FinishedRun | None':
        """The run that it was built on, if that is where it was, or has moved along with this one."""
        if not self.record.parent:
            return None
        stored = portable_path(str(self.settings.parent))
        for path in (stored, self.path.resolve().parent / stored.name, self.folder.public_parent):
            with suppress(InputError, OSError):  # the folder may be gone, or hold another run by now
                parent = FinishedRun(path)
                if parent.record.id == self.record.parent:
                    return parent
        return None

    @property
    def data_names(self) -> list[str]:
        """The last part of the path of each set of labels or footage that it learned from."""
        scenario = self.settings.scenario
        paths = []
        for task in scenario.ordered_tasks:
            labels = (task.train and task.train.ann_file) or (scenario.train and scenario.train.ann_file)
            paths += [labels] if labels and task.uses_labels else []
            paths += task.unlabelled.footage if task.unlabelled else []
        places = [portable_path(scenario.data_root) / portable_path(path) for path in paths]
        # Footage may be given as thousands of single images.
        names = [place.parent.name if place.suffix.lower() in IMAGE_SUFFIXES else place.name for place in places]
        return list(dict.fromkeys(names))

    @property
    def image_count(self) -> int | None:
        """How many images it learned from, without its ancestors'. None if it has no fingerprints to count."""
        digests = []
        try:
            for row in range(int(self.is_update), len(self.results.rows)):
                with np.load(self.folder.trained_file(row), allow_pickle=False) as stored:
                    digests.append(stored['digests'])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return len(np.unique(np.concatenate(digests)))

    @property
    def evaluation(self) -> EvaluationSpec:
        """How its scores were made."""
        return EvaluationSpec.model_validate({key: self.results[key] for key in EvaluationSpec.model_fields})

    @property
    def last_row(self) -> int:
        """The row of its final model."""
        return len(self.results.rows) - 1

    @cached_property
    def check_sets(self) -> list[CheckSet]:
        """That of each column, as it is stored, and of any domain that got labels later. Their images may be absent."""
        scored = len(self.results.columns)
        columns = takewhile(lambda column: column < scored or self.folder.check_file(column).is_file(), count())
        return [read_check_set(self.folder, column, self.classes, self._provenance_of) for column in columns]

    @property
    def domains(self) -> list[str]:
        """The name of each check set."""
        return [check.name for check in self.check_sets]

    @property
    def memory(self) -> FrameStore:
        """The images that it keeps for replay."""
        return FrameStore(self.folder.memory, self.classes)

    @cached_property
    def trained(self) -> Trained:
        """The images that it and its ancestors are known to have trained on."""
        return read_trained(self.folder, self.classes, len(self.results.rows))

    def truth(self, column: int) -> FrameTable:
        """The labels that a domain was scored against. They can be large, so they are not kept."""
        return read_truth(self.folder, column)

    def predicted(self, row: int, column: int, truth: FrameTable | None = None) -> Predicted:
        """The frames and the detections behind a cell of the matrix. Give the ``truth`` if it is read already."""
        truth = truth or self.truth(column)
        return Predicted(truth.frames, Detections.read(self.folder.predictions_file(row, column), truth))

    @cached_property
    def truth_digests(self) -> dict[str, str]:
        """For each domain, a hash of the images and boxes that it was scored on."""
        if not self.is_detection:
            return {self.results.split: sha256(self.folder.samples_file)}
        return {name: _digest(self.truth(column)) for column, name in enumerate(self.results.columns)}

    def check_is_detection(self) -> None:
        """Refuse a classification run."""
        if not self.is_detection:
            raise InputError(f'{self.path} is a classification run, and this needs a detector.')

    def outside(self, place: str | PathLike[str], flag: str) -> Path:
        """A place to write to, which must leave the run as it is."""
        path = portable_path(fspath(place))
        if path.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f'{flag} {path} is within the run {self.path}, which is never changed. Choose another.')
        return path

    def _provenance_of(self, domain: str) -> dict[str, Any]:
        return asdict(Provenance.of_task(self.settings.scenario, domain))


def _digest(truth: FrameTable) -> str:
    digest = hashlib.sha256(json.dumps([truth.classes, list(truth.category_ids)]).encode())
    for frame in truth.frames:
        digest.update(json.dumps([frame.id, frame.path.name, frame.size, len(frame.boxes)]).encode())
        digest.update(frame.boxes.tobytes() + frame.labels.tobytes() + frame.crowd.tobytes())
    return digest.hexdigest()
