"""What an update stores and carries on, with a model that learns nothing in its few steps."""

import json
import re
import shutil

import pytest
from footage import digests, export_footage, image_digests
from forked import Forked, without_supervisor
from support import ALL_METHODS, edit, finish, read, same_weights, train_arguments

from mmclad.cli import main
from mmclad.runs.run import FinishedRun


@pytest.fixture(scope='module')
def parent(scenes, tmp_path_factory):
    """Moved after training, and without its data."""
    root = tmp_path_factory.mktemp('parent')
    data = shutil.copytree(scenes, root / 'data')
    options = ['scenario.order=[city,highway]', 'methods.0.capacity=12', 'check.size=4']
    assert main(train_arguments(data, root / 'run', '--cfg-options', *options, config=ALL_METHODS)) == 0
    shutil.rmtree(data)
    return (root / 'run').rename(root / 'moved')


@pytest.fixture(scope='module')
def night(tmp_path_factory):
    return export_footage(tmp_path_factory.mktemp('night'), 'night', 15, seed=1)


def update(run, data, new, *flags, name='night'):
    return list(map(str, ['update', run, '--data', data, '--name', name, '--work-dir', new, '--max-drop', 100, *flags]))


@pytest.fixture(scope='module')
def updated(parent, night, tmp_path_factory):
    new, before = tmp_path_factory.mktemp('updated'), digests(parent)
    assert main(update(parent, night, new)) == 0
    assert digests(parent) == before
    return new


def memory_of(run):
    return {name: len(records) for name, records in read(run / 'memory' / 'memory.json')['tasks'].items()}


def test_an_update_needs_only_the_run_folder(mmclad, updated):
    results = read(updated / 'results.json')
    assert (results['rows'], results['columns']) == (['parent', 'night'], ['city', 'highway', 'night'])
    assert results['run']['steps'] == [0, 4]
    assert memory_of(updated) == dict(city=4, highway=4, night=4)
    checked, remembered = (image_digests(updated / store) for store in ('check', 'memory'))
    assert len(checked - remembered) == len(checked) == 2 + 1 + 4
    assert 'loss_distill_roi_replayed' in (updated / 'logs' / 'train.log').read_text()
    assert json.loads(mmclad('test', updated, '--json').out)['matrix'] == results['matrix'][1:]
    assert 'The gate passed with reservations' in (updated / 'report.html').read_text()


def test_the_length_follows_the_root_of_the_new_data_unless_it_is_given(mmclad, parent, updated, tmp_path):
    spec = FinishedRun(updated).settings.train_cfg
    assert (spec.max_iters, spec.for_images) == ([3], 10)
    plenty = export_footage(tmp_path / 'plenty', 'rain', 40, seed=3)
    assert mmclad(*update(updated, plenty, tmp_path / 'longer', name='rain')).status == 0
    assert read(tmp_path / 'longer' / 'results.json')['run']['steps'] == [0, 6]  # 3 * sqrt(32 / 10), rounded up
    few = export_footage(tmp_path / 'few', 'rain', 5, seed=4)
    assert mmclad(*update(updated, few, tmp_path / 'as_long', name='rain')).status == 0
    assert read(tmp_path / 'as_long' / 'results.json')['run']['steps'] == [0, 3]
    given = update(updated, plenty, tmp_path / 'given', '--cfg-options', 'train_cfg.max_iters=2', name='rain')
    assert mmclad(*given).status == 0
    assert read(tmp_path / 'given' / 'results.json')['run']['steps'] == [0, 2]


def test_rare_classes_are_drawn_more_often_unless_that_is_turned_off(mmclad, parent, night, updated, tmp_path):
    assert FinishedRun(parent).settings.train_dataloader.repeat_below is None
    assert FinishedRun(updated).settings.train_dataloader.repeat_below == 1
    off = tmp_path / 'off'
    assert mmclad(*update(parent, night, off, '--cfg-options', 'train_dataloader.repeat_below=None')).status == 0
    assert not same_weights(off, updated)
    rain = export_footage(tmp_path / 'rain', 'rain', 15, seed=3)
    assert mmclad(*update(off, rain, tmp_path / 'next', name='rain')).status == 0
    assert FinishedRun(tmp_path / 'next').settings.train_dataloader.repeat_below is None


def test_an_update_that_began_without_those_defaults_resumes_without_them(mmclad, parent, night, updated, tmp_path):
    def as_released(content):
        config = content['config']
        del config['train_cfg']['for_images']
        del config['train_dataloader']['repeat_below']

    older = shutil.copytree(updated, tmp_path / 'older')
    edit(older / 'config.json', as_released)
    done = mmclad(*update(parent, night, older, '--resume'))
    assert done.status == 0, done.err


def test_a_name_used_again_extends_its_domain(mmclad, updated, night, tmp_path):
    more = export_footage(tmp_path / 'more', 'night', 15, seed=2)
    assert mmclad(*update(updated, more, tmp_path / 'new', name='Night')).status == 0
    assert read(tmp_path / 'new' / 'results.json')['columns'] == ['city', 'highway', 'night']
    assert memory_of(tmp_path / 'new') == dict(city=4, highway=4, night=4)
    for store in ('memory', 'check'):
        kept = image_digests(tmp_path / 'new' / store)
        assert [len(kept & image_digests(month)) for month in (night, more)] == [2, 2]
    lines = [line for line in read(tmp_path / 'new' / 'gate.json')['lines'] if line['name'] is None]
    assert [(line['footage'], line['images'], line['max_drop']) for line in lines[2:]] == [
        ('old', 4, 100),  # a fifth of 15, and one more for a class that those lack
        ('new', 3, 100),
    ]


def test_check_images_are_never_trained_on_under_any_name(mmclad, updated, tmp_path):
    more = export_footage(tmp_path / 'more', 'rain', 10, seed=3)
    shutil.copy(next((updated / 'check' / 'images').iterdir()), more / 'images' / 'frame_000000.jpg')
    shutil.copy(next((updated / 'memory' / 'images').iterdir()), more / 'images' / 'frame_000009.jpg')
    done = mmclad(*update(updated, more, tmp_path / 'new', name='rain'))
    assert '1 of the images are check images already, and are not trained on' in done.err
    assert not image_digests(tmp_path / 'new' / 'check') & image_digests(updated / 'memory')
    assert not image_digests(tmp_path / 'new' / 'memory') & image_digests(updated / 'check')


def test_a_folder_that_grew_is_checked_only_on_what_was_added(mmclad, refused, updated, tmp_path):
    grown = export_footage(tmp_path / 'grown', 'night', 25, seed=1)  # its first 15 images are those of `night`
    added = {digest for path, digest in digests(grown, '*.jpg').items() if int(path.stem[-6:]) >= 15}
    labels = grown / 'annotations' / 'instances_default.json'
    for image in (grown / 'images').iterdir():  # the old images now come last
        image.rename(image.with_name(f'again_{24 - int(image.stem[-6:]):06}.jpg'))
    edit(labels, lambda coco: [image.update(file_name=f'again_{25 - image["id"]:06}.jpg') for image in coco['images']])
    assert mmclad(*update(updated, grown, tmp_path / 'new', name='dusk')).status == 0
    checked = {image['file'][:32] for image in read(tmp_path / 'new' / 'check' / 'domain-3.json')['images']}
    assert checked and checked <= {digest[:32] for digest in added}

    # A grandparent's training counts too.
    rain = export_footage(tmp_path / 'rain', 'rain', 5, seed=5)
    city = export_footage(tmp_path / 'city', 'city', 8, seed=0)
    refusal = refused(*update(tmp_path / 'new', rain, tmp_path / 'next', '--val-data', city, name='rain'))
    assert 'were trained on before' in refusal
    for command in ('test', 'inspect'):
        done = mmclad(command, tmp_path / 'new', '--data', city)
        assert (done.status, 'trained on' in done.err) == (0, True)


def test_many_images_without_boxes_must_be_explained(mmclad, refused, parent, night, tmp_path):
    half = shutil.copytree(night, tmp_path / 'half')
    labels = half / 'annotations' / 'instances_default.json'
    edit(labels, lambda coco: coco.update(annotations=[box for box in coco['annotations'] if box['image_id'] % 2]))
    assert re.search(
        '7 of the 15 images .* --drop-empty .* --keep-empty', refused(*update(parent, half, tmp_path / 'a'))
    )
    assert 'have no boxes' in refused('test', parent, '--data', half)
    for flag, count in {'--drop-empty': 8, '--keep-empty': 15}.items():
        done = mmclad('test', parent, '--data', half, flag, '--by', 'size', '--json')
        assert json.loads(done.out)['slices']['size']['small']['images'] == count
    assert mmclad(*update(parent, half, tmp_path / 'b', '--keep-empty')).status == 0


@pytest.mark.slow
def test_a_killed_update_resumes_bit_equal(mmclad, parent, night, updated, tmp_path):
    arguments = update(parent, night, tmp_path, '--resume')
    assert finish(Forked(arguments, PROBE_AT='step 1 2', PROBE_DO='SIGKILL')).returncode == -9
    assert mmclad(*arguments).status == 0
    assert same_weights(tmp_path, updated)
    assert read(tmp_path / 'gate.json') == read(updated / 'gate.json')


def test_the_limits_outlast_a_stop_before_the_first_checkpoint(mmclad, parent, night, updated, tmp_path):
    for name in ('run.json', 'config.json'):
        shutil.copy(updated / name, tmp_path)
    assert mmclad('update', parent, '--data', night, '--name', 'night', '--work-dir', tmp_path, '--resume').status == 0
    assert read(tmp_path / 'gate.json') == read(updated / 'gate.json')


@pytest.mark.slow
def test_an_update_on_two_ranks(parent, night, updated, tmp_path):
    ranks = without_supervisor(update(parent, night, tmp_path))
    assert [(rank.returncode, 'The gate passed' in rank.stdout) for rank in ranks] == [(0, True), (0, False)], ranks
    assert read(tmp_path / 'results.json')['matrix'][0] == read(updated / 'results.json')['matrix'][0]


def test_without_images_nothing_is_stored_and_check_data_stands_in(mmclad, refused, scenes, night, tmp_path):
    first, second, third = (tmp_path / name for name in ('first', 'second', 'third'))
    assert 'Replay stores images' in refused(*train_arguments(scenes, first, '--no-images', config=ALL_METHODS))
    assert (
        mmclad(*train_arguments(scenes, first, '--cfg-options', 'scenario.order=city', config=ALL_METHODS)).status == 0
    )
    assert mmclad(*update(first, night, second, '--no-images')).status == 0
    assert not image_digests(second)
    assert 'data:image' not in (second / 'report.html').read_text()
    assert 'loss_distill_roi_new' in (second / 'logs' / 'train.log').read_text()

    rain, city = (export_footage(tmp_path / name, name, 5, seed=4) for name in ('rain', 'city'))
    assert '--check-data city=PATH' in refused(*update(second, rain, third, name='rain'))
    done = mmclad(*update(second, rain, third, '--check-data', f'city={city}', f'night={night}', name='rain'))
    assert (done.status, done.err.count('so losses are counted from now on')) == (0, 1)
    assert read(third / 'results.json')['matrix'][0][1] == read(second / 'results.json')['matrix'][1][1]
    assert not image_digests(third)


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        (['--max-drop', 'boat=1'], '"boat", which the model lacks'),
        (['--max-drop', 'much'], 'POINTS or CLASS=POINTS'),
        (['--map', 'Car=boat'], '"boat", which is no class'),
        (
            ['--map', *(f'{name}=' for name in ('Pedestrian', 'Cyclist', 'Car', 'Truck', 'Tram', 'Tricycle'))],
            'no val box',
        ),
        (['--val-data', 'nowhere'], 'nowhere does not exist'),
        (['--check-data', 'snow=.'], 'check data for "snow"'),
    ],
)
def test_a_mistake_is_refused_before_training(refused, parent, night, tmp_path, flags, cause):
    assert cause in refused(*update(parent, night, tmp_path / 'new', *flags))
    assert not (tmp_path / 'new').exists()


def test_an_update_never_writes_into_its_parent_or_validates_on_its_training_data(refused, parent, night, tmp_path):
    assert 'never changed' in refused(*update(parent, night, parent / 'inside'))
    assert 'in both the train split' in refused(*update(parent, night, tmp_path, '--val-data', night))


def test_a_model_with_mmclads_modules_is_not_exported(refused, parent, tmp_path):
    assert 'needs ExpandingRCNN, TemperedBBoxHead' in refused('export', parent, '--out', tmp_path)
