"""The library as a guest in someone's process."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LABELED, python, train_arguments

from mmclad.api import train
from mmclad.cli import main

HOST = """
import json, logging, multiprocessing, os, random, resource, signal, warnings
import mmclad.api, mmclad.components, cv2, numpy, torch
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope

DefaultScope.get_instance('host', scope_name='host')
MMLogger.get_instance('host')
multiprocessing.set_start_method('spawn')
cv2.setNumThreads(3)
resource.setrlimit(resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

def state():
    return dict(
        python=hash(random.getstate()),
        numpy=hash(numpy.random.get_state()[1].tobytes()),
        torch=hash(torch.get_rng_state().numpy().tobytes()),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        fills=torch.utils.deterministic.fill_uninitialized_memory,
        gradients=torch.is_grad_enabled(),
        scope=DefaultScope.get_current_instance().scope_name,
        logger=[MMLogger.get_current_instance().instance_name, len(MMLogger.get_current_instance().handlers)],
        ours=[logging.getLogger('mmclad').level, len(logging.getLogger('mmclad').handlers)],
        warnings=id(warnings.showwarning),
        start=multiprocessing.get_start_method(),
        opencv=cv2.getNumThreads(),
        files=resource.getrlimit(resource.RLIMIT_NOFILE),
        sigterm=str(signal.getsignal(signal.SIGTERM)),
    )

states = [state()]
options = {'limit': 2, 'scenario.order': 'night'}
run = mmclad.api.train('demo/finetune', data_root=os.environ['SCENES'], work_dir=os.environ['RUN'], options=options)
states.append(state())
for _ in range(2):
    run.predict(os.environ['IMAGE'])
    states.append(state())
print(json.dumps(states))
"""


@pytest.mark.slow
def test_training_and_predicting_leave_the_process_as_it_was(scenes, tmp_path):
    image = next((scenes / LABELED / 'test').iterdir())
    before, *after = json.loads(python(HOST, SCENES=scenes, RUN=tmp_path, IMAGE=image))
    assert (before['scope'], before['start'], before['opencv']) == ('host', 'spawn', 3)
    assert after == [before] * 3


def test_the_command_off_the_main_thread_and_the_function_write_the_same_log(scenes, tmp_path, caplog):
    flags = ['--limit', 2, '--cfg-options', 'scenario.order=night']
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(main, train_arguments(scenes, tmp_path / 'a', *flags, config='demo/best')).result() == 0
    caplog.clear()
    train('demo/best', data_root=scenes, work_dir=tmp_path / 'b', options={'limit': 2, 'scenario.order': 'night'})
    by_command, by_function = (
        [
            re.sub(r'[\d.]+|Exp name: \w+', '', line)
            for line in (tmp_path / run / 'logs/train.log').read_text().splitlines()
        ]
        for run in 'ab'
    )
    ours = [line for line in by_function if 'DEBUG' in line and 'Warning' not in line]
    assert ours == [line for line in by_command if 'DEBUG' in line and 'Warning' not in line]
    assert any('after night' in line for line in ours)
    assert sum('INFO' in line for line in by_function) == sum('INFO' in line for line in by_command) > 0
    assert all(record.levelno >= logging.WARNING for record in caplog.records)  # the host asked for no more
