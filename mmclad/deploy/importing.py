"""The experiment that makes a run of an ordinary MMDetection model, without training it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.config.schema import as_list, normalize_name
from mmclad.datasets.formats.coco import read_coco
from mmclad.deploy.labels import Labels
from mmclad.deploy.update import without_stored_images
from mmclad.errors import InputError, as_input_error, listing
from mmclad.files import portable_path
from mmclad.models.weights import read_weights

logger = logging.getLogger(__name__)

# A trained model goes on at about the rate at which its schedule ended.
_RATE_FACTOR = 0.1


def import_experiment(
    config_file: Path, checkpoint: Path, data: Labels, class_order: str | None, options: Mapping[str, Any]
) -> Experiment:
    """Take the model, the pipelines and the optimizer from someone's config, and the task from the data flags."""
    for file in (config_file, checkpoint):
        if not file.is_file():
            raise InputError(f'{file} is not a file.')
    stock = read_config(config_file)
    config = read_config(PACKAGED_CONFIGS / '_base_' / 'imported.py')
    with as_input_error(f'{config_file} is not a whole MMDetection config'):
        test_set = _innermost((stock.get('test_dataloader') or stock['val_dataloader']).dataset)
        train_set = stock.train_dataloader.dataset if stock.get('train_dataloader') else None
        config.model = _model(stock)
        config.test_pipeline = test_set.pipeline
        config.train_pipeline = _train_pipeline(train_set, test_set.pipeline)
        _take_training(stock, config)
    config.update({key: stock[key] for key in ('custom_imports', 'default_scope') if key in stock})
    config.imported = str(checkpoint.absolute())
    dataset = _innermost(train_set) if train_set else test_set
    config.scenario = data.scenario(_classes(dataset, checkpoint, data, class_order))
    if options.get('keep_images') is False:
        without_stored_images(config)
    return experiment_of(config, config_file, options)


def _model(stock: ConfigDict) -> ConfigDict:
    model = stock['model']
    if 'data_preprocessor' in stock:  # as the Runner does
        model.setdefault('data_preprocessor', stock.data_preprocessor)
    return model


def _innermost(dataset: ConfigDict) -> ConfigDict:
    inner = dataset.get('dataset') or dataset.get('datasets')
    return _innermost(as_list(inner)[0]) if inner else dataset


def _train_pipeline(dataset: ConfigDict | None, test_pipeline: list[ConfigDict]) -> list[Any]:
    if dataset and (pipeline := _innermost(dataset).pipeline)[-1].type == 'PackDetInputs':
        return pipeline
    logger.warning('The config has no pipeline for single training images. Updates use the test pipeline, with flips.')
    load, *others = (step for step in test_pipeline if step.type not in ('LoadAnnotations', 'PackDetInputs'))
    return [load, dict(type='LoadAnnotations'), *others, dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')]


def _take_training(stock: ConfigDict, config: ConfigDict) -> None:
    if stock.get('optim_wrapper') and stock.get('train_dataloader'):
        config.optim_wrapper = stock.optim_wrapper
        config.optim_wrapper.optimizer.lr *= _RATE_FACTOR
        config.optim_wrapper.accumulative_counts = 1
        config.train_dataloader.batch_size = stock.train_dataloader.get('batch_size', 1)
        config.train_dataloader.num_workers = stock.train_dataloader.get('num_workers', 0)


def _classes(dataset: ConfigDict, checkpoint: Path, data: Labels, class_order: str | None) -> list[str]:
    """In the order of the model's outputs."""
    configured = as_list((dataset.get('metainfo') or {}).get('classes') or [])
    saved = read_weights(checkpoint).classes
    if not configured and not saved:
        raise InputError("Neither the config nor the checkpoint names the classes. Set the dataset's metainfo.classes.")
    if not configured:
        return list(saved or ())
    if saved and list(map(normalize_name, saved)) != list(map(normalize_name, configured)):
        raise InputError(
            f'The config has the classes {list(configured)}, but {checkpoint} has {saved}. Use its config.'
        )
    if class_order == 'config' or (dataset.type.rpartition('.')[2] != 'CocoDataset' and class_order is None):
        return list(configured)

    listed, source = _annotation_order(dataset, data)
    by_name = {normalize_name(name): name for name in configured}
    in_file = list(dict.fromkeys(by_name[normalize_name(name)] for name in listed if normalize_name(name) in by_name))
    if class_order == 'annotations':
        if absent := [name for name in configured if name not in in_file]:
            raise InputError(f'{source} cannot give the class order, since it does not list {listing(absent)}.')
        return in_file
    if in_file != [name for name in configured if name in in_file]:
        raise InputError(
            f'The class order differs: {listing(configured, 100)} in the config, but {listing(in_file, 100)} in '
            f"{source}. MMDetection's CocoDataset goes by the annotations, so if the model was trained on a file with "
            'that order, pass --class-order annotations. Otherwise pass --class-order config.'
        )
    return list(configured)


def _annotation_order(dataset: ConfigDict, data: Labels) -> tuple[list[str], Path]:
    """That of the file which the model was trained on, or else that of the sample, if it is COCO JSON too."""
    trained_on = portable_path(dataset.get('data_root') or '') / portable_path(dataset.get('ann_file') or '')
    if trained_on.is_file():
        return read_coco(trained_on).classes, trained_on
    table, file = data.as_written()
    # BDD100K's files number nothing, and their table's ids are a range of ours.
    return table.classes if isinstance(table.category_ids, list) else [], file
