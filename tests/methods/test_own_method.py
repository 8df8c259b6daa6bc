import re

import numpy as np
import pytest
import torch
from forked import Forked
from support import REPOSITORY, finish, same_weights, train_arguments

from mmclad.engine.method_set import build_methods
from mmclad.errors import InputError
from mmclad.methods import Method
from mmclad.registry import METHODS


def test_the_example_in_the_docs(scenes, tmp_path, monkeypatch):
    method, config = re.findall(r'```python\n(.*?)```', (REPOSITORY / 'docs' / 'extending.md').read_text(), re.DOTALL)
    (tmp_path / 'my_methods.py').write_text(method)
    (tmp_path / 'config.py').write_text(config)
    train = train_arguments(scenes, tmp_path / 'run', '--limit', 8, config=tmp_path / 'config.py')
    monkeypatch.syspath_prepend(tmp_path)
    done = finish(Forked(train))  # so that the method is not left registered
    assert done.returncode == 0, done.stderr
    logged = re.findall(r'loss_stay_close: ([\d.]+)', (tmp_path / 'run' / 'logs' / 'train.log').read_text())
    assert len(logged) == 3
    assert min(map(float, logged)) > 0


class Projecting(Method):
    """Has a layer that its state leaves out, and counts in NumPy."""

    def setup(self):
        self.layer = torch.nn.Linear(3, 1)
        torch.nn.init.zeros_(self.layer.bias)
        self.counts = np.zeros((2, 1), np.int16)
        type(self).latest = self

    def losses(self, batch):
        self.counts += 1
        anchors = self.run.detector.rpn_head.rpn_cls.bias[:3]
        return dict(projected=(self.layer(anchors) - 5 * int(self.counts.sum())).square().sum())

    def state_dict(self):
        return dict(counts=self.counts, total=self.counts.sum())

    def load_state_dict(self, state):
        assert isinstance(state['total'], np.integer)
        self.counts = state['counts']


@pytest.fixture
def using(monkeypatch, scenes):
    def arguments(method, run):
        monkeypatch.setitem(METHODS.module_dict, method.__name__, method)
        options = ['scenario.order=[city]', 'train_cfg.max_iters=3', f'methods=[dict(type={method.__name__!r})]']
        return train_arguments(scenes, run, '--resume', '--cfg-options', *options)

    return arguments


def test_an_own_layer_learns_and_resumes_with_numpy_in_the_state(mmclad, using, tmp_path):
    assert mmclad(*using(Projecting, tmp_path / 'whole')).status == 0
    whole = Projecting.latest
    assert whole.layer.bias > 0
    assert mmclad(*using(Projecting, tmp_path / 'resumed'), PROBE_AT='step 0 1', PROBE_DO='SIGTERM').status == 143
    assert mmclad(*using(Projecting, tmp_path / 'resumed')).status == 0
    assert same_weights(tmp_path / 'whole', tmp_path / 'resumed')
    assert Projecting.latest.layer.weight.equal(whole.layer.weight)
    np.testing.assert_array_equal(Projecting.latest.counts, whole.counts, strict=True)


def test_what_a_resume_could_not_restore_is_refused_before_the_first_step(refused, using, tmp_path):
    class Late(Method):
        def start_task(self, task):
            self.layer = torch.nn.Linear(1, 1)

    class Unsafe(Method):
        def state_dict(self):
            return dict(place=tmp_path)

    assert 'Make it in setup()' in refused(*using(Late, tmp_path / 'late'))
    assert 'Unsafe holds pathlib' in refused(*using(Unsafe, tmp_path / 'unsafe'))
    assert not list(tmp_path.rglob('*.pth'))


@pytest.mark.parametrize(
    ('name', 'advice'),
    [
        ('end_tsak', 'Did you mean "end_task"'),
        ('loss', 'Did you mean "losses"'),
        ('on_task_end', 'Did you mean "end_task"'),
        ('before_task', 'Did you mean "start_task"'),
        ('before_backward', 'The calls are'),
    ],
)
def test_a_misspelt_call_is_refused_and_a_helper_of_that_name_is_not(monkeypatch, name, advice):
    monkeypatch.setitem(METHODS.module_dict, 'Own', type('Own', (Method,), {name: lambda self: None}))
    with pytest.raises(InputError, match=advice):
        build_methods([dict(type='Own')], Method, 'detection')
    METHODS.get('Own').setup = eval(f'lambda self: self.{name}()')
    assert build_methods([dict(type='Own')], Method, 'detection')
