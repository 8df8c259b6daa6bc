"""Which images the labels of --data and --val-data get, when --images names a folder."""

from pathlib import Path

import pytest
from squares import write_squares

from mmclad.config.schema import ScenarioSpec
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.labels import Labels


def folders_read(data, val_data, images, data_root=None):
    keys = Labels(data, 'night', val_data, images, data_root=data_root).scenario(['car', 'person'])
    scenario = Scenario(ScenarioSpec.model_validate(keys))
    frames = [scenario.splits(split)[0].frames for split in ('train', 'val')]
    return [{frame.path.parent.name for frame in split} for split in frames]


def move_labels(folder, path):
    Path(path).parent.mkdir(exist_ok=True)
    (folder / 'labels.json').rename(path)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize('val_data', ['held', 'held/labels.json'])
@pytest.mark.parametrize('seed', [0, 1], ids=['same names', 'other names'])
def test_held_out_labels_keep_the_images_that_are_with_them(val_data, seed):
    move_labels(write_squares(Path('frames'), count=4), 'export/labels.json')
    write_squares(Path('held'), count=2, seed=seed)
    assert folders_read('export', val_data, 'frames') == [{'frames'}, {'held'}]


def test_held_out_labels_without_their_images_take_those_of_the_flag():
    move_labels(write_squares(Path('frames'), count=4), 'export/labels.json')
    move_labels(write_squares(Path('frames'), count=2, seed=1), 'held/labels.json')
    Path('held/plot.png').write_bytes(Path('frames/0-00.png').read_bytes())
    assert folders_read('export', 'held', 'frames') == [{'frames'}, {'frames'}]


@pytest.mark.parametrize('data_root', [None, '.'])
def test_the_flag_chooses_for_both_splits_of_one_data_set(data_root):
    for seed, name in enumerate(['day', 'held']):
        write_squares(Path('frames'), count=4, seed=seed).joinpath('labels.json').unlink()
        move_labels(write_squares(Path('previews'), count=4, seed=seed), f'previews/{name}.json')
    assert folders_read('previews/day.json', 'previews/held.json', 'frames', data_root) == [{'frames'}, {'frames'}]
