"""Nothing in a run folder executes or is imported, whichever command opens it."""

import shutil
import sys

import pytest
from mmengine.config import Config
from support import LABELED, annotations, edit, read, train_arguments

from mmclad.api import InputError, load_run
from mmclad.config.experiment import PlainConfig
from mmclad.runs.stored_config import read_config, read_literal_config, write_config

TOUCH = "__import__('pathlib').Path('executed').touch()"


@pytest.fixture
def run(finished_run, tmp_path, monkeypatch):
    """A copy of a run, in the folder that we work in. A module there leaves a mark if it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / 'stranger.py').write_text(TOUCH)
    yield shutil.copytree(finished_run, tmp_path / 'run')
    sys.modules.pop('stranger', None)


@pytest.fixture
def building(scenes, run):
    """The commands that build parts from a run's config."""
    data = ['--data', annotations(scenes, 'val'), '--images', scenes / LABELED / 'val', '--name', 'new']
    return [
        ['test', run],
        ['predict', run, scenes / LABELED / 'test', '--out', 'out'],
        ['export', run, '--out', 'out'],
        ['update', run, *data, '--work-dir', 'new'],
        train_arguments(scenes, 'new', '--first-task-from', run),
        ['inspect', run, '--cfg-options', 'model.backbone.with_cp=True'],
    ]


def test_code_in_the_config_of_format_1_is_refused_by_every_command(refused, scenes, finished_run, run, building):
    (run / 'config.json').unlink()
    (run / 'config.py').write_text((run / 'config.py').read_text() + f'note = {TOUCH}\n')
    reading = [['inspect', run], ['report', run, finished_run], train_arguments(scenes, run, '--resume')]
    for command in building + reading:
        assert 'is not a plain value' in refused(*command), command
    assert not (run.parent / 'executed').exists()


@pytest.mark.parametrize(
    'text',
    ['import os', "_base_ = 'other.py'", 'a = dict(**b)', 'a = b', "a = f'{1}'", 'a = [1] * 9', 'a = (', 'a.b = 1'],
)
def test_only_plain_values_are_read(tmp_path, text):
    (tmp_path / 'config.py').write_text(f'seed = 0\n{text}\n')
    with pytest.raises(InputError, match='Line 2 of'):
        read_literal_config(tmp_path / 'config.py')


def test_both_forms_give_back_the_config(tmp_path):
    values = dict(
        model=dict(strides=(1, -2.5, None), levels=[dict(on=True, ranges=((0, 1e8),))], by_number={1: 'a'}),
        names={"it's 夜": '{{ fileDirname }}', '__tuple__': []},
    )
    write_config(tmp_path / 'config.json', Config(values))
    (tmp_path / 'config.py').write_text(PlainConfig(values).pretty_text, 'utf-8-sig')
    assert read_config(tmp_path / 'config.json').to_dict() == values
    assert read_literal_config(tmp_path / 'config.py').to_dict() == values
    with pytest.raises(InputError, match=r'use plain ones: model\.0=inf'):
        write_config(tmp_path / 'config.json', Config(dict(model=[float('inf')])))


def test_the_python_copy_of_the_config_is_never_read(mmclad, run):
    (run / 'config.py').write_text(TOUCH)
    assert mmclad('export', run, '--out', 'out').status == 0
    assert not (run.parent / 'executed').exists()


def test_an_import_needs_the_users_word(mmclad, refused, scenes, finished_run, run, building):
    edit(run / 'config.json', lambda content: content['config']['custom_imports']['imports'].append('stranger'))
    for command in building:
        assert '--allow-import stranger' in refused(*command), command
    with pytest.raises(InputError, match='import it first'):
        load_run(run).predict(next((scenes / LABELED / 'test').iterdir()))
    assert mmclad('report', run).status == mmclad('inspect', run).status == 0
    assert not (run.parent / 'executed').exists()
    assert mmclad('export', run, '--out', 'out', '--allow-import', 'stranger').status == 0
    assert (run.parent / 'executed').exists()


@pytest.mark.parametrize(
    'change',
    [
        lambda config: config['model']['backbone'].update(type='stranger'),
        lambda config: config['model']['backbone'].update(type='stranger.Backbone'),
        lambda config: config['model']['backbone'].update(_scope_='stranger'),
        lambda config: config['model'].update(type='AdaptedDetector', detector='stranger.Detector', adapters=[]),
        lambda config: config['model']['test_cfg']['rcnn']['nms'].update(type=TOUCH),
        lambda config: config['model'].update(teacher_config='stranger.py'),
        lambda config: config['model']['neck'].update(padding_mode='stranger'),
        lambda config: config.update(default_scope='stranger'),
        lambda config: config.update({f'{TOUCH}; note': 1}),
        lambda config: config['test_pipeline'].append(dict(type='os.mkdir', path='executed')),
        lambda config: config['test_pipeline'].append(dict(type='subprocess.Popen', args=['touch', 'executed'])),
        lambda config: config['test_pipeline'].append(dict(type='RandomChoiceResize', resize_type='stranger.Resize')),
    ],
)
def test_a_config_cannot_reach_code_through_mmengine(refused, run, change):
    edit(run / 'config.json', lambda content: change(content['config']))
    assert str(run) in refused('test', run)
    assert not (run.parent / 'executed').exists()


def test_the_dotted_path_of_a_part_and_a_folder_named_like_one_are_no_imports(mmclad, run):
    (run.parent / 'ResNet').mkdir()
    edit(run / 'config.json', lambda content: content['config']['model']['neck'].update(type='mmdet.models.FPN'))
    assert mmclad('export', run, '--out', 'out').status == 0


def test_a_stored_image_name_cannot_lead_out_of_the_run(refused, run, building):
    name = read(run / 'check' / 'domain-0.json')['images'][0]['file']
    shutil.copy(run / 'check' / 'images' / name, run)
    edit(run / 'check' / 'domain-0.json', lambda content: content['images'][0].update(file=f'../../{name}'))
    assert 'no name that mmclad gives' in refused(*building[3])


def test_an_update_does_not_log_to_the_account_of_whoever_made_the_run(mmclad, run, building):
    wandb = dict(type='WandbVisBackend', init_kwargs=dict(entity='stranger', mode='disabled'))
    edit(run / 'config.json', lambda content: content['config']['visualizer']['vis_backends'].append(wandb))
    done = mmclad(*building[3], '--limit', 2, '--max-drop', 100)
    assert (done.status, 'WandbVisBackend is not used' in done.err) == (0, True)
    assert read('new/config.json')['config']['visualizer']['vis_backends'] == [dict(type='LocalVisBackend')]
