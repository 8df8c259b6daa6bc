"""What the held-out images of a domain can be used for."""

from dataclasses import dataclass

from mmclad.config.schema import ScenarioSpec
from mmclad.files import read_json
from mmclad.runs.folder import RunFolder


@dataclass(frozen=True)
class Provenance:
    """Which classes are labelled in a domain, if any, and where its check images come from."""

    classes: list[str]
    is_test: bool = False
    maybe_trained_on: bool = False  # as by a model that was trained elsewhere, on data of which they are a part

    @classmethod
    def of_task(cls, scenario: ScenarioSpec, name: str) -> 'Provenance':
        """What a scenario says of a task. One that it lacks is taken to have val images with every class."""
        if not (task := next((task for task in scenario.tasks if task.name == name), None)):
            return cls(list(scenario.classes))
        has_val = any(split and split.ann_file for split in (scenario.val, task.val))
        is_divided = scenario.train_fraction or scenario.hold_out
        return cls([scenario.classes[label] for label in scenario.labels_of(task)], not (has_val or is_divided))

    def labels(self, classes: list[str]) -> list[int]:
        """The labels of the labelled classes, among these."""
        return [label for label, name in enumerate(classes) if name in self.classes]


def read_provenance(folder: RunFolder, column: int) -> Provenance:
    """That of one of a run's domains. A check set of format 1 does not state it, so it is read from the config."""
    content = read_json(folder.check_file(column))
    if 'provenance' in content:
        return Provenance(**content['provenance'])
    return Provenance.of_task(folder.read_experiment(builds=False).settings.scenario, content['name'])
