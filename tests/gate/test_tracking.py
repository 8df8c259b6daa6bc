"""An update inherits its parent's trackers, and they get its verdict."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from footage import export_footage
from support import edit, python, read, train_arguments

from mmclad.cli import main
from mmclad.runs.trackers import inherited_trackers, is_trusted, trust

HAS_TRACKERS = all(map(find_spec, ('mlflow', 'alembic', 'tensorboard', 'wandb')))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_TRACKERS, reason='needs the trackers')]
DOMAIN = 'night (wet)'


@pytest.fixture(scope='module', autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('MLFLOW_DISABLE_TELEMETRY', 'true')
        patch.delenv('MLFLOW_TRACKING_URI', raising=False)
        for name, value in dict(MODE='offline', ERROR_REPORTING='false', CONSOLE='off').items():
            patch.setenv(f'WANDB_{name}', value)
        for name in ('CACHE', 'CONFIG', 'DATA'):
            patch.setenv(f'WANDB_{name}_DIR', str(tmp_path_factory.mktemp('wandb')))
        yield


def update(root, run, *options):
    flags = ['--data', root / 'labels', '--name', DOMAIN, '--work-dir', run, '--max-drop', 100, '--limit', 4]
    return list(map(str, ['update', root / 'day', *flags, *(['--cfg-options', *options] if options else [])]))


@pytest.fixture(scope='module')
def root(scenes, tmp_path_factory):
    """day names three trackers, and its update, night, names none."""
    root = tmp_path_factory.mktemp('tracked')
    export_footage(root / 'labels', 'night', 10, seed=1)
    store = dict(tracking_uri=f'sqlite:///{root}/store.db', artifact_location=(root / 'artifacts').as_uri())
    mlflow = dict(type='MLflowVisBackend', exp_name='fleet', run_name='first', **store)
    trackers = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend'), mlflow]
    options = ['scenario.order=[city]', 'train_cfg.max_iters=2', f'visualizer.vis_backends={trackers}']
    assert main(train_arguments(scenes, root / 'day', '--cfg-options', *options)) == 0
    assert main(update(root, root / 'night')) == 0
    return root


@pytest.fixture
def night(root, tmp_path):
    return shutil.copytree(root / 'night', tmp_path / 'night')


def name_trackers(run, *trackers):
    edit(run / 'config.json', lambda content: content['config']['visualizer'].update(vis_backends=trackers))


def logged_verdicts(run):
    lines = map(json.loads, (run / 'logs/vis_data/scalars.json').read_text().splitlines())
    return [line for line in lines if 'gate/passed' in line]


def mlflow_runs(root):
    from mlflow import MlflowClient

    client = MlflowClient(f'sqlite:///{root}/store.db')
    return {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name('fleet').experiment_id])
    }


def test_the_json_log_has_each_score_and_change(root):
    (logged,) = logged_verdicts(root / 'night')
    gate = read(root / 'night/gate.json')
    assert (logged['gate/passed'], logged['gate/verdict']) == (1, gate['verdict'])
    assert logged['step'] == sum(read(root / 'night/run.json')['steps'])
    measured = [line for line in gate['lines'] if line['boxes']]
    assert {line['footage'] for line in measured if line['name']} == {'old', 'new'}
    for line in measured:
        subject = f'gate/{line["footage"]}/{line["domain"]}/{line["name"]}'.removesuffix('/None')
        gap = line['since_parent']
        assert [logged[f'{subject}/mAP50'], logged[f'{subject}/change']] == [gap['other'], gap['difference']]


def test_a_later_verdict_joins_the_training_run_in_mlflow_and_tensorboard(mmclad, root, night):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    before = mlflow_runs(root)['night']
    assert before.data.metrics['gate/passed'] == 1
    assert before.data.metrics['gate/new/night _wet_/change'] == logged_verdicts(night)[0][f'gate/new/{DOMAIN}/change']
    assert before.data.metrics['continual/city/mAP50'] == read(night / 'results.json')['matrix'][1][0]

    # The parent now seems to have found every object of the old domain.
    perfect = [dict(box, score=1.0) for box in read(night / 'predictions/truth-0.json')['annotations']]
    (night / 'predictions/after-0-on-0.json').write_text(json.dumps(perfect))
    assert mmclad('gate', night, '--max-drop', 1).status == 3
    runs = mlflow_runs(root)
    after = runs['night']
    assert sorted(runs) == ['first', 'night']
    assert (after.data.metrics['gate/passed'], after.data.tags['gate/verdict']) == (0, 'failed')
    assert (after.info.run_id, after.info.end_time) == (before.info.run_id, before.info.end_time)

    board = EventAccumulator(str(night / 'logs/vis_data')).Reload()
    step = board.Scalars('continual/city/mAP50')[-1].step
    assert [(event.step, event.value) for event in board.Scalars('gate/passed')] == [(step, 1), (step, 0)]
    assert board.Scalars('gate/old/city/change')[-1].value < -50
    assert board.Tensors('gate/verdict/text_summary')[-1].tensor_proto.string_val == [b'failed']


def test_a_tracker_that_fails_changes_neither_the_verdict_nor_the_status(mmclad, root, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError('the store is away')

    for method in ('log_batch', 'log_artifact'):
        monkeypatch.setattr(f'mlflow.MlflowClient.{method}', fail)
    store = dict(tracking_uri=f'sqlite:///{root}/store.db', artifact_location=tmp_path.as_uri(), exp_name='broken')
    trackers = [dict(type='MLflowVisBackend', **store), dict(type='LocalVisBackend')]
    done = mmclad(*update(root, tmp_path / 'run', f'visualizer.vis_backends={trackers}'))
    assert done.status == 0, done.err
    assert done.err.count('MLflowVisBackend failed, and the run goes on') == 1
    assert 'MLflowVisBackend did not get the verdict (RuntimeError: the store is away)' in done.err
    assert logged_verdicts(tmp_path / 'run')[0]['gate/verdict'] == read(tmp_path / 'run/gate.json')['verdict']


def test_a_verdict_is_not_sent_to_the_store_of_whoever_made_the_run(mmclad, night, tmp_path):
    name_trackers(night, dict(type='MLflowVisBackend', tracking_uri=f'sqlite:///{tmp_path}/theirs.db'))
    done = mmclad('gate', night)
    assert (done.status, 'The verdict is not sent' in done.err) == (0, True)
    assert not (tmp_path / 'theirs.db').exists()


def test_a_tracker_is_inherited_once_its_place_is_known_to_be_the_users(monkeypatch, tmp_path):
    wandb = dict(type='WandbVisBackend', init_kwargs=dict(project=tmp_path.name, id='first', name='first'))
    mlflow = dict(type='MLflowVisBackend', tracking_uri=f'sqlite:///{tmp_path}/store.db')
    assert inherited_trackers([wandb, mlflow, dict(type='TensorboardVisBackend', save_dir=str(tmp_path))]) == []
    trust(wandb)
    monkeypatch.setenv('MLFLOW_TRACKING_URI', mlflow['tracking_uri'])
    assert inherited_trackers([wandb, mlflow]) == [dict(wandb, init_kwargs=dict(project=tmp_path.name)), mlflow]
    assert is_trusted(dict(type='MLflowVisBackend', exp_name='fleet'))


def test_the_json_log_alone_loads_no_library(night):
    name_trackers(night, dict(type='LocalVisBackend'))
    code = f"""
import sys
from mmclad.gate.tracking import log_verdict
from mmclad.gate.verdict import read_verdict
from mmclad.runs.run import FinishedRun
run = FinishedRun({str(night)!r})
log_verdict(run, read_verdict(run))
print(sys.modules.keys() & {{'torch', 'mlflow', 'wandb', 'tensorboard'}})
"""
    assert (python(code), len(logged_verdicts(night))) == ('set()', 2)


def test_wandb_gets_the_verdict_in_the_run_of_the_training(mmclad, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = mmclad(*update(root, 'run', "visualizer.vis_backends=[dict(type='WandbVisBackend')]"))
    assert done.status == 0, done.err
    logs = list(Path('run').glob('logs/vis_data/wandb/offline-run-*/*.wandb'))
    assert {log.name for log in logs} == {f'run-{read("run/run.json")["id"]}.wandb'}
    content = b''.join(log.read_bytes() for log in logs)
    for text in ('continual/city/mAP50', 'gate/passed', read('run/gate.json')['verdict']):
        assert text.encode() in content
