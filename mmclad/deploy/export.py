"""Ships a run as files that need no mmclad. Every format needs the gate's word, and carries that and the thresholds."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmclad import __version__
from mmclad.config.experiment import Experiment, PlainConfig
from mmclad.deploy.onnx.model import DESCRIPTION as ONNX_DESCRIPTION
from mmclad.deploy.onnx.model import GRAPH as ONNX_GRAPH
from mmclad.deploy.run import AnyPath, Run
from mmclad.errors import InputError, listing
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE, ThresholdRule
from mmclad.files import check_format, read_json, write_bytes, write_json, writing_to
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.gate.clearance import clear
from mmclad.gate.sentences import verdict_notes
from mmclad.gate.verdict import Verdict
from mmclad.results import Export

THRESHOLDS = 'thresholds.json'
EXPORT = 'export.json'
THRESHOLDS_FORMAT = 1
EXPORT_FORMAT = 1


class Shipment:
    """A run on its way into a folder. Making it refuses a run that has not passed its gate, unless ``force``."""

    def __init__(self, run: Run, out: AnyPath, rule: str | None = None, force: bool = False) -> None:
        run.check_is_detection()
        self.run = run
        self.place = run.outside(out, '--out')
        self.clearance = clear(run, force)
        # The verdict is on the model at the thresholds of the gate's rule.
        self._rule = str(ThresholdRule.parse(run.threshold_rule if rule is None else rule))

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
        chosen = self.run.thresholds(self._rule)
        return dict(thresholds=chosen, threshold_rule=self._rule, fallback_threshold=DEFAULT_MIN_SCORE)

    @cached_property
    def description(self) -> dict[str, Any]:
        """What every format says of the run."""
        return dict(
            mmclad=__version__,
            classes=self.run.classes,
            **self.thresholds,
            **self.clearance.as_json(),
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


def read_thresholds(path: Path, classes: Sequence[str]) -> dict[str, Any]:
    """An export's ``thresholds.json``, for the model beside it."""
    content = read_json(path)
    check_format(content, THRESHOLDS_FORMAT, path)
    if list(content.get('thresholds') or ()) != list(classes):
        raise InputError(f'{path} is not for the classes of the model beside it. Export the run again.')
    return content


def export_pytorch(shipment: Shipment) -> Export:
    """Write files that stock MMDetection reads, or those that the model's own library does."""
    import torch  # only now, so that a refusal shows before torch has loaded
    from mmdet.registry import MODELS

    from mmclad.engine.process import mmdetection_process

    run = shipment.run
    experiment = run.built_experiment
    with mmdetection_process(experiment.config, torch.device('cpu')):
        # Of the class that the config names, since adapters around a model are no part of its library's files.
        own_names = getattr(MODELS.get(experiment.config.model.type), 'export_names', None)
        shipment.claim(own_names or ('config.py', 'model.pth'))
        detector = run.build()
        files = (
            detector.export_files(experiment.config, run.classes) if own_names else _stock_files(detector, experiment)
        )
    thresholds = dict(format=THRESHOLDS_FORMAT, **shipment.thresholds)
    export = Export(format=EXPORT_FORMAT, **shipment.description)
    export.paths = shipment.write({**files, THRESHOLDS: thresholds, EXPORT: export})
    return export


def _stock_files(detector: Any, experiment: Experiment) -> dict[str, bytes]:
    import torch

    from mmclad.models.weights import cpu_state

    config = _plain_config(experiment)
    checkpoint = BytesIO()
    meta = dict(dataset_meta=dict(classes=experiment.settings.scenario.classes))
    torch.save(dict(state_dict=cpu_state(detector), meta=meta), checkpoint)
    return {'config.py': config.pretty_text.encode(), 'model.pth': checkpoint.getvalue()}


def _plain_config(experiment: Experiment) -> Config:
    from mmclad.models.pretrained import without_pretrained

    model = without_pretrained(experiment.section('model'))
    loader = experiment.as_config().test_dataloader
    modules = dict(_modules_of([model, loader.dataset.pipeline]))
    if ours := [name for name, module in modules.items() if module.partition('.')[0] == 'mmclad']:
        raise InputError(
            f'The model needs {listing(ours)}, which stock MMDetection lacks. Its config.py and model.pth work there '
            'after `import mmclad`, and --format onnx needs neither.'
        )
    # Of the user's own modules, only those that the model is made of.
    packages = {module.partition('.')[0] for module in modules.values()}
    imports = [name for name in experiment.config.custom_imports.imports if name.partition('.')[0] in packages]
    loader.dataset.update(ann_file='annotations.json', data_prefix=dict(img=''), test_mode=True)
    loader.sampler = dict(type='DefaultSampler', shuffle=False)
    return PlainConfig(
        dict(
            default_scope=experiment.config.default_scope,
            model=model,
            test_cfg=dict(type='TestLoop'),
            test_dataloader=loader,
            test_evaluator=dict(type='CocoMetric', metric='bbox', ann_file='annotations.json'),
            visualizer=dict(type='DetLocalVisualizer', name='visualizer'),
            **(dict(custom_imports=dict(imports=imports)) if imports else {}),
        )
    )


def _modules_of(node: Any) -> Iterator[tuple[str, str]]:
    """Each registered type in a config, with the Python module that defines it."""
    from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS

    if isinstance(node, dict):
        if isinstance(name := node.get('type'), str):
            found = (registry.get(name) for registry in (MODELS, TASK_UTILS, TRANSFORMS))
            yield from ((name, kind.__module__) for kind in found if inspect.isclass(kind))
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from _modules_of(child)
