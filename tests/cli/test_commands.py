import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from support import QUICK, REPOSITORY, annotations, edit, finish, python, read, start, start_mmclad, train_arguments

from mmclad.cli.training import run_train


def test_inspect_counts_images_and_boxes(mmclad, scenes):
    header, *rows = (line.split() for line in mmclad('inspect', QUICK, '--data-root', scenes).out.splitlines())
    labels = [box['category_id'] for box in read(annotations(scenes, 'test'))['annotations'] if box['image_id'] <= 5]
    assert header == ['task', 'split', 'images', 'boxes', 'Pedestrian', 'Cyclist', 'Car', 'Truck', 'Tram', 'Tricycle']
    assert rows[2] == ['city', 'test', '5', str(len(labels)), *(str(labels.count(id_)) for id_ in range(1, 7))]
    assert len(rows) == 12


def test_the_light_commands_load_no_torch(scenes, finished_run, tmp_path):
    kept = finished_run / 'predictions'
    commands = [
        ['inspect', QUICK, '--data-root', str(scenes)],
        ['score', str(kept / 'truth-0.json'), str(kept / 'after-0-on-0.json')],
        ['compare', str(finished_run), str(finished_run), '--resamples', '5'],
        ['report', str(finished_run), '--out', str(tmp_path / 'page.html')],
    ]
    out = python(f'import sys; from mmclad.cli import main; print([*map(main, {commands}), "torch" in sys.modules])')
    assert out.endswith('[0, 0, 0, 0, False]')
    assert '+0.0 to +0.0' in out


@pytest.mark.slow
def test_the_test_command_repeats_the_last_row_and_changes_nothing(finished_run):
    before = {path: path.stat().st_mtime_ns for path in finished_run.rglob('*')}
    done = finish(
        start(
            [
                sys.executable,
                REPOSITORY / 'tools' / 'test_continual.py',
                finished_run,
                '--json',
                '--allow-import',
                'probes',
            ]
        )
    )
    assert json.loads(done.stdout)['matrix'] == read(finished_run / 'results.json')['matrix'][-1:]
    assert {path: path.stat().st_mtime_ns for path in finished_run.rglob('*')} == before


def test_the_test_command_on_val_and_moved_data(mmclad, finished_run, own_scenes):
    edit(annotations(own_scenes, 'val'), lambda content: content.update(info='changed'))
    done = mmclad('test', finished_run, '--split', 'val', '--data-root', own_scenes)
    assert (done.status, done.out.startswith('mAP50 on val')) == (0, True)
    assert 'instance_val.json changed' in done.err


def test_a_model_is_not_scored_under_other_class_names(refused, finished_run):
    classes = read(finished_run / 'results.json')['classes'][::-1]
    assert 'scenario.classes' in refused('test', finished_run, '--cfg-options', f'scenario.classes={classes}')


@pytest.mark.parametrize('command', [['test'], ['compare', '.']])
def test_a_folder_that_is_no_run(refused, tmp_path, command):
    assert 'not a finished run' in refused(*command, tmp_path)


def test_runs_on_other_images_are_not_paired(refused, finished_run, tmp_path):
    other = shutil.copytree(finished_run, tmp_path / 'other')
    edit(other / 'predictions' / 'truth-2.json', lambda content: content['annotations'].pop())
    assert '"night" was scored on other images' in refused('compare', finished_run, other)


def test_doctor_checks_a_config_and_says_what_to_fix(mmclad, scenes, tmp_path):
    healthy = mmclad('doctor', QUICK, '--data-root', scenes)
    assert healthy.status == 0
    assert all(
        word in healthy.out for word in ('mmdet        3.3.0', 'compiled mmcv', '4 tasks, 58 images', 'All is well')
    )
    ailing = mmclad('doctor', QUICK, '--data-root', tmp_path / 'nowhere')
    assert (ailing.status, 'data         FIX: The data root' in ailing.out) == (2, True)


@pytest.mark.parametrize('command', [['doctor'], ['train', QUICK]])
def test_opencv_without_libgl(tmp_path, command):
    (tmp_path / 'cv2.py').write_text('raise ImportError("libGL.so.1: cannot open shared object file")')
    done = finish(start_mmclad(command, cwd=tmp_path))
    assert done.returncode == 2
    assert 'opencv-python-headless' in done.stdout + done.stderr
    assert 'Traceback' not in done.stderr


@pytest.mark.slow
def test_the_train_script_is_the_train_command(scenes, finished_run, tmp_path):
    _, *arguments = train_arguments(scenes, tmp_path)
    done = finish(start([sys.executable, REPOSITORY / 'tools' / 'train_continual.py', *arguments]))
    assert read(tmp_path / 'results.json')['matrix'] == read(finished_run / 'results.json')['matrix']
    assert len(done.stdout[done.stdout.index('mAP50 on test') :].splitlines()) == 11
    assert done.returncode == 0
    assert {' left' in line for line in done.stderr.splitlines() if line.strip()} == {True}


@pytest.mark.slow
def test_the_demo_learns_and_forgets_less_with_methods(mmclad, monkeypatch, tmp_path):
    monkeypatch.setattr('mmclad.cli.demo.run_train', partial(run_train, options={'scenario.order': ['city', 'night']}))
    done = mmclad('demo', '--work-dir', tmp_path)
    results = read(tmp_path / 'finetune' / 'results.json')
    assert min(np.diagonal(results['matrix'])) >= 50
    assert results['summary']['worst_drop'] >= 10
    best = read(tmp_path / 'best' / 'results.json')
    assert best['summary']['worst_drop'] < results['summary']['worst_drop'] / 2
    assert min(np.diagonal(best['matrix'])) >= 50
    assert results['origin'] == 'generated scenes'
    assert 'mAP50 on test (generated scenes)' in done.out
