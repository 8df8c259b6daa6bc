import json

import pytest
from support import finish, read, start_mmclad, train_arguments


def with_backend(scenes, run, backend):
    return train_arguments(scenes, run, '--resume', '--cfg-options', f'visualizer.vis_backends.0.type={backend}')


def test_the_local_log_has_one_step_axis(finished_run):
    lines = list(map(json.loads, (finished_run / 'logs/vis_data/scalars.json').read_text().splitlines()))
    assert [(line['step'], line['task']) for line in lines if 'loss' in line][6:8] == [(7, 0), (8, 1)]


def test_tensorboard_shows_one_run_across_tasks_and_a_resume(mmclad, scenes, tmp_path):
    events = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')
    train = with_backend(scenes, tmp_path, 'TensorboardVisBackend')
    assert mmclad(*train, PROBE_AT='step 1 0', PROBE_DO='SIGTERM').status == 143
    assert mmclad(*train).status == 0

    (folder,) = {path.parent for path in tmp_path.rglob('events.out.*')}
    board = events.EventAccumulator(str(folder)).Reload()
    assert [event.step for event in board.Scalars('loss')] == list(range(1, 17))
    city = board.Scalars('continual/city/mAP50')
    assert [event.step for event in city] == [7, 10, 13, 16]
    assert [event.value for event in city] == pytest.approx(
        [row[0] for row in read(tmp_path / 'results.json')['matrix']]
    )


@pytest.mark.slow
def test_wandb_gets_one_run_across_tasks_and_a_resume(scenes, tmp_path):
    pytest.importorskip('wandb')
    train = with_backend(scenes, tmp_path / 'run', 'WandbVisBackend')
    offline = dict(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', WANDB_CONSOLE='off')
    offline |= {f'WANDB_{name}_DIR': tmp_path for name in ('CACHE', 'CONFIG', 'DATA')}
    stopped = finish(start_mmclad(train, tmp_path, PROBE_AT='step 1 0', PROBE_DO='SIGTERM', **offline))
    assert stopped.returncode == 143, stopped.stderr
    done = finish(start_mmclad(train, tmp_path, **offline))
    assert done.returncode == 0, done.stderr

    logs = sorted(tmp_path.glob('run/logs/vis_data/wandb/offline-run-*/*.wandb'))
    assert [log.name for log in logs] == [f'run-{read(tmp_path / "run" / "results.json")["run"]["id"]}.wandb'] * 2
    assert b'continual/rain/mAP50' in logs[1].read_bytes()


@pytest.mark.slow
def test_mlflow_gets_one_run_across_tasks_and_a_resume(mmclad, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv('MLFLOW_DISABLE_TELEMETRY', 'true')
    monkeypatch.delenv('MLFLOW_TRACKING_URI', raising=False)
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip('mlflow')
    pytest.importorskip('alembic')
    train = with_backend(scenes, tmp_path / 'run', 'MLflowVisBackend')
    train += ['scenario.tasks.1.name=road (wet)', 'scenario.order=["city","road (wet)"]']
    assert mmclad(*train, PROBE_AT='step 1 0', PROBE_DO='SIGTERM').status == 143
    done = mmclad(*train, 'checkpoint.keep=3')
    assert done.status == 0, done.err

    client = mlflow.MlflowClient(f'sqlite:///{tmp_path}/run/logs/vis_data/mlflow.db')
    (run,) = client.search_runs([client.get_experiment_by_name('mmclad').experiment_id])
    assert sorted(entry.step for entry in client.get_metric_history(run.info.run_id, 'loss')) == list(range(1, 11))
    assert run.data.metrics['continual/road _wet_/mAP50'] == read(tmp_path / 'run/results.json')['matrix'][1][1]
    assert sorted(file.path for file in client.list_artifacts(run.info.run_id)) == ['config.py', 'results.json']
    assert [path.name for path in tmp_path.iterdir()] == ['run']
