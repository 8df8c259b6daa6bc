"""Makes a run of public weights as they are, within an update's folder, so that the update has a parent."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmengine.config import ConfigDict

from mmclad import jobs
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.config.names import normalize_name
from mmclad.config.schema import ScenarioSpec, TaskSpec
from mmclad.datasets.checks import check_images
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.formats.discovery import has_labels
from mmclad.datasets.scenario import Scenario
from mmclad.datasets.separation import separate_splits, widen_hold_out
from mmclad.deploy.labels import Labels
from mmclad.deploy.public_models import BASE, distinct_names, open_public_model
from mmclad.deploy.run import Run
from mmclad.deploy.update import scenario_with_new_classes
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.logs import silenced
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

# The config keys that say what the public model is.
_MODEL_KEYS = ('model', 'load_from', 'test_pipeline', 'tuning', 'check', 'limit')


class PublicParent:
    """Public weights that an update adds classes to. Their old data is unknown, so their one domain has no labels."""

    def __init__(self, name: str, data: Labels, check_data: Mapping[str, str], footage: Sequence[str]) -> None:
        """Of ``check_data``, footage joins the parent's check images, and labels are left for the update."""
        if len(check_data) > 1:
            raise InputError(f'{name} has one old domain, so give --check-data one path, and not {len(check_data)}.')
        self._source = name.rstrip('/') if '://' in name else str(portable_path(name).absolute())
        self._model = open_public_model(name)
        self._domain = next(iter(check_data), 'base')
        self.check_data = {name: path for name, path in check_data.items() if has_labels(replace(data, data=path).path)}
        self._footage = [*footage, *(path for name, path in check_data.items() if name not in self.check_data)]
        mapped = set(map(normalize_name, data.mapping))
        names = [name for name in data.boxed_classes() if normalize_name(name) not in mapped]
        matched = ClassGraph.load().match(names, self._model.trained_classes)
        if synonyms := {
            name: theirs for name, theirs in matched.items() if normalize_name(name) != normalize_name(theirs)
        }:
            logger.info('The model knows %s.', listing(f'{name} as {theirs}' for name, theirs in synonyms.items()))
        self.data = replace(data, mapping={**synonyms, **data.mapping})

    @contextmanager
    def as_run(
        self, added: Sequence[str], every: float | None, options: Mapping[str, Any], launcher: str | None, resume: bool
    ) -> Iterator[Run]:
        """The parent's run, which is made unless the update has begun. The ranks stay together for the block."""
        if options.get('keep_images') is False:
            raise InputError("The gate needs to keep images of a public model's boxes, which --no-images forbids.")
        update = RunFolder(options['work_dir'])
        folder = RunFolder(update.public_parent)
        update.check_is_ours()
        update.check_may_start(resume)
        with Ranks(launcher) as ranks:
            if not ranks.gather(update.has_progress)[0]:
                experiment = self._experiment(added, every, options, folder, ranks.world_size)
                ranks.on_main(lambda: shutil.rmtree(folder.path) if folder.has_record else None)
                jobs.train(experiment, launcher, writes_report=False)
            if not folder.is_finished or Run(folder.path).settings.public_model != self._source:
                raise InputError(f'Cannot resume {update.path}, which was started from another model than this.')
            yield Run(folder.path)

    def _experiment(
        self, added: Sequence[str], every: float | None, options: Mapping[str, Any], folder: RunFolder, processes: int
    ) -> Experiment:
        model = self._model
        rows = distinct_names(model.classes)
        classes = model.trained_classes
        footage = self.data.footage([*self._footage, *self._held_out_images(classes, added)], every)
        task = dict(name=self._domain, unlabelled=dict(footage, with_labels=False))
        load = dict(type='LoadImageFromFile')
        pack = dict(type='PackDetInputs')
        config = read_config(BASE)
        config.update(
            ConfigDict(
                model=model.config,
                load_from=model.weights,
                load_from_classes=rows,
                public_model=self._source,
                imported=self._source,
                scenario=dict(data_root=self.data.data_root or '/', classes=classes, tasks=[task]),
                train_pipeline=[
                    load,
                    dict(type='LoadAnnotations'),
                    model.resize,
                    dict(type='RandomFlip', prob=0.5),
                    pack,
                ],
                test_pipeline=[load, model.resize, pack],
                train_cfg=dict(max_epochs=1),
                train_dataloader=dict(batch_size=processes),
                work_dir=str(folder.path),
            )
        )
        own = {key: value for key, value in options.items() if key.partition('.')[0] in _MODEL_KEYS}
        return experiment_of(config, BASE, own)

    def _held_out_images(self, classes: list[str], added: Sequence[str]) -> list[str]:
        """Those that the update will hold out. This also refuses its mistakes before any weights are fetched."""
        with silenced('mmclad.deploy.update'), silenced('mmclad.datasets.separation'):  # the update will say all that
            earlier = ScenarioSpec(classes=classes, tasks=[TaskSpec(name=self._domain)])
            scenario = Scenario(ScenarioSpec.model_validate(scenario_with_new_classes(self.data, earlier, added)))
            check_images(scenario.all_splits(all_classes=False))
            widen_hold_out(scenario)
            separate_splits(scenario, is_from_flags=True)
        return [str(frame.path.absolute()) for frame in scenario.splits('val')[0].frames]
