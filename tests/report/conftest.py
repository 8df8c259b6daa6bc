import pytest
from footage import export_footage
from support import edit, train_arguments

from mmclad.cli import main


@pytest.fixture(scope='session')
def runs(scenes, tmp_path_factory):
    """Two branches from day, not to be changed.

    snow learns from unlabelled footage, and its update is night. more learns day's domain again and cuts its check set,
    and its update, bus, adds a class on other footage of the night.
    """
    root = tmp_path_factory.mktemp('lineage')
    options = ['scenario.order=[city]', 'train_cfg.max_iters=80', 'evaluation.split=val', 'scenario.train_fraction=0.6']
    assert main(train_arguments(scenes, root / 'day', '--cfg-options', *options, config='demo/best')) == 0
    buses = export_footage(root / 'buses', 'night', 12, seed=4)
    edit(buses / 'annotations' / 'instances_default.json', lambda content: content['categories'][2].update(name='Bus'))
    steps = dict(
        snow=['day', 'snow', '--unlabelled', export_footage(root / 'footage', 'rain', 12, seed=1)],
        night=['snow', 'night', '--data', export_footage(root / 'labels', 'night', 12, seed=2)],
        more=['day', 'city', '--data', export_footage(root / 'streets', 'city', 12, seed=3)],
        bus=['more', 'night', '--data', buses, '--add-classes'],
    )
    for name, (parent, domain, *flags) in steps.items():
        flags += ['--name', domain, '--work-dir', root / name, '--force', '--cfg-options', 'train_cfg.max_iters=4']
        flags += ['check.size=4'] * (name == 'more')
        assert main(list(map(str, ['update', root / parent, *flags]))) in (0, 3)
    return root
