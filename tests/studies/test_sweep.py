import csv
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
from forked import Forked
from support import QUICK, annotations, edit, read

from mmclad.studies import sweep as sweeping
from mmclad.studies import workers
from mmclad.studies.candidates import parse_grid
from mmclad.studies.workers import Workers

RATE = 'optim_wrapper.optimizer.lr'


@pytest.fixture
def started(monkeypatch):
    """Makes runs start as forks, which spares their imports. Holds the arguments of each."""
    commands = []

    def start(self, arguments, output, variables):
        commands.append(arguments)
        process = Forked(arguments)

        def done():
            if is_done := process.poll() is not None:
                with output.open('a') as file:
                    file.writelines(process.communicate())
            return is_done

        return SimpleNamespace(done=done, terminate=process.kill, wait=process.wait)

    monkeypatch.setattr(Workers, 'start', start)
    monkeypatch.setattr(sweeping, '_POLL_SECONDS', 0.05)
    return commands


def config(folder, name, text):
    (folder / 'mine').mkdir(exist_ok=True)
    (folder / 'mine' / name).write_text(text)
    return folder / 'mine' / name


def rows(path):
    with path.open(newline='', encoding='utf-8') as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_some_configs_run_with_the_first_seed_alone(mmclad, scenes, started, tmp_path):
    rival = config(tmp_path, 'rival.py', f"_base_ = {QUICK!r}\nmethods = [dict(type='Temperature')]")
    sweep = ['sweep', QUICK, '--seeds', 5, 3, '--one-seed', rival, '--work-dir', tmp_path, '--data-root', scenes]
    assert mmclad(*sweep, '--limit', 2, '--cfg-options', 'scenario.order=[city]').status == 0
    runs = sorted(run.relative_to(tmp_path).as_posix() for run in tmp_path.glob('*/seed*'))
    assert runs == ['mine_rival/seed5', 'tests_quick_config/seed3', 'tests_quick_config/seed5']
    assert [row['seeds'] for row in rows(tmp_path / 'table.csv')] == ['2', '1']


@pytest.mark.slow
def test_a_first_task_is_trained_once_and_a_second_call_trains_nothing(mmclad, refused, scenes, started, tmp_path):
    # Temperature changes the model, so its first task serves no other run, although it is named first.
    tempered = config(tmp_path, 'tempered.py', f"_base_ = {QUICK!r}\nmethods = [dict(type='Temperature')]")
    sweep = ['sweep', tempered, QUICK, '--seeds', 3, '--jobs', 2, '--work-dir', tmp_path, '--data-root', scenes]
    sweep += ['--limit', 2, '--no-images', '--cfg-options', 'scenario.order=[city,night]']
    assert mmclad(*sweep).status == 0
    runs = [tmp_path / name / 'seed3' for name in ('mine_tempered', 'tests_quick_config')]
    results = [read(run / 'results.json') for run in runs]
    assert [(each['run']['seed'], each['run']['first_task_from']) for each in results] == [(3, str(runs[1])), (3, None)]
    assert (runs[1] / 'logs' / 'output.log').read_text().startswith(f'$ mmclad {shlex.join(started[0])}\n')

    table, gap = rows(tmp_path / 'table.csv'), results[1]['summary']['average'] - results[0]['summary']['average']
    assert [float(row['average']) for row in table] == [each['summary']['average'] for each in results]
    assert float(table[1]['average difference']) == pytest.approx(gap)
    assert [float(row['night']) for row in rows(tmp_path / 'final.csv')] == [each['matrix'][1][1] for each in results]

    assert (mmclad(*sweep).status, len(started), rows(tmp_path / 'table.csv')) == (0, 2, table)
    (tmp_path / 'mmclad-sweep.manifest').unlink()  # as the first releases left the folder
    assert mmclad(*sweep).status == 0
    (tmp_path / 'mmclad-sweep.manifest').unlink()
    (tmp_path / 'table.md').write_text('My remarks')
    assert 'already has table.md,' in refused(*sweep)
    (tmp_path / 'table.md').unlink()
    assert 'lr: 0.003 -> 0.1' in refused(*sweep, f'{RATE}=0.1')


@pytest.mark.slow
def test_orders_are_averaged_and_paired_and_a_frozen_model_keeps_its_first_task(mmclad, scenes, started, tmp_path):
    frozen = config(tmp_path, 'frozen.py', f'_base_ = {QUICK!r}\ntrain_cfg = dict(max_iters=[60, 0])')
    tuned = config(tmp_path, 'tuned.py', f'_base_ = {QUICK!r}\ntrain_cfg = dict(max_iters=[60, 30])')
    orders = ['city,night', 'night,city']
    assert (
        mmclad('sweep', frozen, tuned, '--orders', *orders, '--work-dir', tmp_path, '--data-root', scenes).status == 0
    )
    kept, moved = (
        [read(tmp_path / name / f'seed0-{order}' / 'results.json') for order in orders]
        for name in ('mine_frozen', 'mine_tuned')
    )
    assert [','.join(each['rows']) for each in (*kept, *moved)] == 2 * orders
    for still, trained in zip(kept, moved, strict=True):
        assert still['run']['steps'] == [60, 0]
        assert still['matrix'] == 2 * [trained['matrix'][0]] != trained['matrix']

    def mean(runs, figure):
        return sum(map(figure, runs)) / 2

    averages = [mean(runs, lambda run: run['summary']['average']) for runs in (kept, moved)]
    table = rows(tmp_path / 'table.csv')
    assert [(row['runs'], float(row['average'])) for row in table] == [('2', pytest.approx(each)) for each in averages]
    assert float(table[1]['average difference']) == pytest.approx(averages[1] - averages[0])
    night = mean(moved, lambda run: run['matrix'][1][run['columns'].index('night')])
    assert float(rows(tmp_path / 'final.csv')[1]['night']) == pytest.approx(night)


@pytest.mark.slow
def test_a_grid_is_judged_on_val_and_a_failed_run_stops_no_other(mmclad, drives, started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / '=a&b_<i>.py').write_text("_base_ = 'mmclad::demo_c/finetune.py'")
    broken = config(tmp_path, 'broken.py', "_base_ = 'mmclad::demo_c/finetune.py'\nmethods = [dict(type='Replay')]")
    options = ['limit=8', 'stream.size=16', 'stream.test_every=None', 'model.backbone.base_channels=2']
    sweep = ['sweep', '=a&b_<i>.py', broken, '--seeds', 0, 1, '--grid', f'{RATE}=-1,0.02,0', '--work-dir', 'out']
    done = mmclad(*sweep, '--jobs', 1, '--data-root', drives, '--cfg-options', *options)
    assert (done.status, '8 of the runs failed' in done.err, len(started)) == (1, True, 8)

    (folder,) = (tmp_path / 'out').glob('*=a_b_*')
    scores = {
        (run.parent.name.removeprefix(f'{RATE}='), run.name): read(run / 'results.json')['summary']['amca']
        for run in (path.parent for path in folder.glob('*/*/results.json'))
    }
    means = {rate: (scores[rate, 'val-seed0'] + scores[rate, 'val-seed1']) / 2 for rate in ('0', '0.02')}
    best = max(means, key=means.get)
    assert len(set(means.values())) == 2
    assert sorted(key for key in scores if 'test' in key[1]) == [(best, 'test-seed0'), (best, 'test-seed1')]

    winner, no_winner, negative, *tried = rows(tmp_path / 'out' / 'table.csv')
    first, second = scores[best, 'test-seed0'], scores[best, 'test-seed1']
    assert (winner['variant'], winner['seeds']) == (f"'=a&b_<i>, {RATE}={best}", '2')
    assert float(winner['amca']) == pytest.approx((first + second) / 2)
    spread = abs(scores['0.02', 'val-seed0'] - scores['0.02', 'val-seed1']) / 2**0.5
    assert float(tried[0]['amca sd']) == pytest.approx(spread)
    assert 'on test' in winner['scores'] and all('on val' in row['scores'] for row in tried)
    assert [row['variant'] for row in tried if row['chosen']] == [winner['variant']]
    assert 'seed 0, 1 failed: optim_wrapper' in negative['failed'] and 'not for classification' in tried[-1]['failed']
    assert (no_winner['seeds'], no_winner['amca']) == ('0', '')
    escaped = {'table.md': r'=a\&b\_\<i\>', 'table.tex': r'=a\&b\_\textless{}i', 'report.html': '=a&amp;b_&lt;i&gt;'}
    for name, text in escaped.items():
        content = (tmp_path / 'out' / name).read_text()
        assert text in content and '<i>,' not in content and 'failed' in content


def test_when_a_shared_first_task_fails_the_next_run_trains_it(mmclad, started, tmp_path):
    sweep = ['sweep', 'demo/finetune', 'demo/best', '--jobs', 2, '--work-dir', tmp_path, '--data-root', tmp_path / 'no']
    assert (mmclad(*sweep).status, len(started)) == (1, 2)
    assert not any('--first-task-from' in word for command in started for word in command)
    assert all('is not a folder' in row['failed'] for row in rows(tmp_path / 'table.csv'))


def test_a_stopped_sweep_stops_its_runs(mmclad, monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    calls = []
    job = SimpleNamespace(done=interrupt, terminate=lambda: calls.append('signal'), wait=lambda: calls.append('wait'))
    monkeypatch.setattr(Workers, 'start', lambda *_: job)
    assert mmclad('sweep', 'demo_c/finetune', '--seeds', 0, 1, 2, '--jobs', 2, '--work-dir', tmp_path).status == 130
    assert calls == ['signal', 'signal', 'wait', 'wait']


def test_grid_values_may_hold_commas():
    words = ['a=[12,6], [6,3]', "b=dict(x=1,y=(2,3)),'p,q'", 'c=1', 'c=2,1']
    assert parse_grid(words) == dict(a=['[12,6]', '[6,3]'], b=['dict(x=1,y=(2,3))', "'p,q'"], c=['1', '2'])


@pytest.mark.parametrize(
    ('arguments', 'cause'),
    [
        (['--grid', 'amp'], 'KEY=A,B'),
        (['--grid', 'seed=0,1'], '--seeds'),
        (['--grid', 'optim_wraper.optimizer.lr=1,2'], '--grid optim_wraper.optimizer.lr: nothing reads'),
        (['--grid', *(f'{key}=1,2,3,4,5,6,7,8,9,10' for key in 'abcde')], '100,000 runs'),
        (['configs/demo_c/finetune.py'], 'would share a folder'),
        (['--orders', 'a,b', 'a,c'], 'the same tasks'),
        (['--orders', 'a,b', 'b,a'], 'order has "a", which is no task'),
        (['--orders', 'a,b', '--cfg-options', 'scenario.order=[a]'], 'Leave out one'),
        (['--launcher', 'slurm'], '--executor slurm'),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(refused, tmp_path, arguments, cause):
    assert cause in refused('sweep', 'demo_c/finetune', *arguments, '--work-dir', tmp_path / 'out')
    assert not (tmp_path / 'out').exists()


def test_each_slot_gets_a_free_gpu_or_a_share_of_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr('mmclad.studies.workers.usable_cores', lambda: 8)
    monkeypatch.setattr('os.sysconf', lambda _: 2**18)
    monkeypatch.delenv('OMP_NUM_THREADS')
    assert Workers(None).slots(99) == [dict(OMP_NUM_THREADS='1')] * 8
    assert Workers(None).slots(2) == [dict(OMP_NUM_THREADS='4')] * 2

    (tmp_path / 'nvidia-smi').write_text("#!/bin/sh\nprintf 'GPU-a, 3, 80\\nGPU-b, 60, 80\\nGPU-c, 0, 80\\n'")
    (tmp_path / 'nvidia-smi').chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path))
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES')
    assert [slot['CUDA_VISIBLE_DEVICES'] for slot in Workers(None).slots(99)] == ['GPU-a', 'GPU-c']
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '1,2')
    assert [slot['CUDA_VISIBLE_DEVICES'] for slot in Workers(3).slots(99)] == ['1', '2', '1']


# Stands in for `mmclad train`. Its first call gives Slurm's warning and saves when told to; its second finishes.
TRAINING = """
import os, shutil, signal, sys, time
run = sys.argv[2].removeprefix('--work-dir=')
if not os.path.exists(run + '/saved'):
    signal.signal(signal.SIGTERM, lambda *_: (open(run + '/saved', 'w'), sys.exit(143)))
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGUSR2)
    os.kill(os.getppid(), signal.SIGUSR2)
    time.sleep(60)
    sys.exit(1)
shutil.copytree(sys.argv[1], run, dirs_exist_ok=True)
"""


@pytest.mark.slow
def test_submitit_requeues_a_run_that_saved_and_loads_no_old_pickle(
    mmclad, scenes, finished_run, tmp_path, monkeypatch
):
    pytest.importorskip('submitit')
    command = [sys.executable, '-c', TRAINING, str(finished_run)]
    monkeypatch.setattr('mmclad.studies.workers.mmclad_command', lambda arguments: [*command, arguments[2]])
    handed = tmp_path / 'submitit' / '1_submitted.pkl'
    handed.parent.mkdir()
    handed.write_bytes(b'cos\nmkdir\n(V%b\ntR.' % bytes(tmp_path / 'unpickled'))
    done = mmclad('sweep', QUICK, '--executor', 'local', '--data-root', scenes, '--work-dir', tmp_path)
    assert done.status == 0, done.err
    assert (tmp_path / 'tests_quick_config' / 'seed0' / 'saved').exists()
    assert (
        float(rows(tmp_path / 'table.csv')[0]['average']) == read(finished_run / 'results.json')['summary']['average']
    )
    assert list(tmp_path.rglob('*.pkl')) == [handed] and not (tmp_path / 'unpickled').exists()


@pytest.mark.skipif(bool(shutil.which('sbatch')), reason='would submit to a real cluster')
def test_slurm_gets_the_options(mmclad, tmp_path, monkeypatch):
    pytest.importorskip('submitit')
    answers = dict(srun='', sbatch='echo Submitted batch job 7', sacct=r"printf 'JobID|State|NodeList\n7|FAILED|n\n'")
    for name, answer in answers.items():
        (tmp_path / name).write_text(f'#!/bin/sh\n{answer}\n')
        (tmp_path / name).chmod(0o755)
    options = ['--executor', 'slurm', '--executor-options', 'slurm_partition=gpu', 'timeout_min=90', 'cpus_per_task=3']
    done = mmclad('sweep', 'demo_c/finetune', *options, '--work-dir', tmp_path / 'out', PATH=tmp_path)
    assert (done.status, 'no message' in done.err) == (1, True)
    script = next((tmp_path / 'out').rglob('7_submission.sh')).read_text()
    for line in ('partition=gpu', 'time=90', 'cpus-per-task=3', 'gpus-per-node=1'):
        assert f'#SBATCH --{line}\n' in script


def test_a_slurm_job_has_ended_only_once_it_cannot_come_back(tmp_path, monkeypatch):
    submitit = pytest.importorskip('submitit')
    now, state = 0, None
    monkeypatch.setattr(workers, 'time', SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(submitit.SlurmJob.watcher, 'get_info', lambda *_, **__: dict(State=state))
    job = workers.SlurmJob(theirs := submitit.SlurmJob(tmp_path, '7'))
    for state in ('PENDING', 'CONFIGURING', 'SUSPENDED', 'PREEMPTED', 'REQUEUED', 'NODE_FAIL', 'RUNNING', 'TIMEOUT'):
        now += 200
        assert not job.done(), state
    now += 200
    assert job.done()
    for state in ('FAILED', 'CANCELLED by 1000', 'OUT_OF_MEMORY', 'COMPLETED'):
        assert workers.SlurmJob(theirs).done(), state
    state = 'RUNNING'
    theirs.paths.result_pickle.touch()
    assert job.done()


OWN_METHOD = """
from mmclad.methods import Method
from mmclad.registry import METHODS

@METHODS.register_module(force=True)
class Swept(Method):
    def start_task(self, task):
        from . import weights
"""


@pytest.mark.slow
def test_old_results_are_not_served_for_new_code_or_labels(mmclad, refused, own_scenes, started, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config(tmp_path, 'method.py', OWN_METHOD)
    weights = config(tmp_path, 'weights.py', 'WEIGHT = 1')
    text = "custom_imports = dict(imports=['mine.method'])\nmethods = [dict(type='Swept')]"
    swept = config(tmp_path, 'swept.py', f"_base_ = 'mmclad::demo/finetune.py'\n{text}")
    sweep = ['sweep', swept, '--work-dir', tmp_path / 'out', '--data-root', own_scenes, '--limit', 2]
    sweep += ['--cfg-options', 'scenario.order=[city]']
    assert mmclad(*sweep).status == 0
    weights.write_text('# A remark\nWEIGHT = (1)')
    assert (mmclad(*sweep).status, len(started)) == (0, 1)
    weights.write_text('WEIGHT = 2')
    assert 'The code of mine.weights has changed' in refused(*sweep)
    (tmp_path / 'out/mine_swept/seed0/logs/code.json').unlink()
    assert (mmclad(*sweep).status, len(started)) == (0, 1)
    edit(annotations(own_scenes, 'test'), lambda content: content['annotations'].pop(0))
    assert 'instance_test.json has changed' in refused(*sweep)
