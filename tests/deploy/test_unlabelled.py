"""Updates and scenarios that learn from footage without labels."""

import re
import shutil
from pathlib import Path

import cv2
import pytest
from footage import export_footage
from forked import without_supervisor
from hub_models import save_model
from probes import steps_seen
from support import LABELED, QUICK, annotations, read, same_weights, train_arguments, write
from videos import write_video

from mmclad.cli import run_command

PARTS = (
    "methods=[dict(type='Replay',capacity=4,per_batch=1),dict(type='Distillation',losses=[dict(type='RoILoss')]),"
    "dict(type='WeightMerging'),dict(type='DomainPretraining',steps=2),dict(type='Restyle'),"
    "dict(type='MeanTeacher',burn_in=0.25,thresholds=(0.1,0.2)),dict(type='Masking')]"
)


@pytest.fixture(scope='module')
def night(tmp_path_factory):
    """Labelled images, and a video of other ones."""
    root = tmp_path_factory.mktemp('night')
    filmed = sorted((export_footage(root / 'filmed', 'night', 6, seed=2) / 'images').iterdir())
    write_video(root / 'drive.mp4', [cv2.imread(str(path)) for path in filmed], rate=2)
    export_footage(root / 'labelled', 'night', 6, seed=1)
    return root


def update(run, new, *flags):
    return list(map(str, ['update', run, '--name', 'night', '--work-dir', new, '--max-drop', 100, *flags]))


def test_footage_alone_makes_a_run_that_says_what_it_did_not_measure(mmclad, city_run, night, tmp_path):
    (checked,) = list((city_run / 'check').rglob('*.jpg'))[:1]
    cv2.imwrite(str(tmp_path / 'copy.png'), cv2.imread(str(checked)))
    footage = ['--unlabelled', night / 'drive.mp4', tmp_path / 'copy.png', '--every', 1]
    length = ['--cfg-options', 'train_cfg.max_iters=4']
    done = mmclad(*update(city_run, tmp_path / 'new', *footage, *length), PROBE_DIR=tmp_path)
    assert done.status == 0, done.err
    assert 'Left out 1 unlabelled frames that are held-out images' in done.err
    new = [[name for name in step['files'] if len(name) < 30] for step in steps_seen(tmp_path, 0)]
    assert list(map(len, new)) == [0, 0, 2, 2]
    assert {name for names in new for name in names} == {
        f'drive_00000{number}.jpg' for number in (0, 2)
    }  # 4 is held out

    results, gate = (read(tmp_path / 'new' / name) for name in ('results.json', 'gate.json'))
    assert (results['rows'], results['columns'], gate['gain_measured']) == (
        ['parent', 'night'],
        ['city', 'night'],
        False,
    )
    assert (results['matrix'][1][1], done.out.split('\n')[0].count('night, was not measured')) == (None, 1)
    assert [image['source'] for image in read(tmp_path / 'new/check/domain-1.json')['images']] == ['drive_000004.jpg']
    assert 'unlabelled footage' in str(results['rules'])
    for text in (done.out, (tmp_path / 'new' / 'report.html').read_text()):
        assert 'The gain on the new footage was not measured' in text
    for command in ('inspect', 'test', 'report'):
        out = ['--out', tmp_path / 'page.html'] if command == 'report' else []
        assert mmclad(command, tmp_path / 'new', *out).status == 0

    assert mmclad(*update(tmp_path / 'new', tmp_path / 'next', '--data', night / 'labelled')).status == 0
    assert read(tmp_path / 'next' / 'results.json')['columns'] == ['city', 'night']
    assert all(image['boxes'] for image in read(tmp_path / 'next/check/domain-1.json')['images'])

    # Labels that arrive later are judged without training, and are the domain's check set from then on.
    reading = ['--map', 'Tram=Truck', '--drop-empty']
    weights = (tmp_path / 'new' / 'model.pth').stat().st_mtime_ns
    done = mmclad(*update(city_run, tmp_path / 'new', *footage, '--resume', '--val-data', night / 'labelled', *reading))
    assert (done.status, read(tmp_path / 'new' / 'gate.json')['gain_measured']) == (0, True)
    assert (tmp_path / 'new' / 'model.pth').stat().st_mtime_ns == weights
    assert [bool(image['boxes']) for image in read(tmp_path / 'new/check/domain-1.json')['images']] == [True] * 6
    assert mmclad(*update(city_run, tmp_path / 'new', *footage, '--resume')).status == 0
    assert read(tmp_path / 'new' / 'gate.json')['gain_measured']


def test_a_run_without_images_finds_its_unlabelled_check_images_in_the_footage(
    mmclad, refused, scenes, city_run, night, tmp_path
):
    assert mmclad(*update(city_run, tmp_path / 'new', '--unlabelled', night / 'drive.mp4', '--no-images')).status == 0
    city, rain = (export_footage(tmp_path / name, name, 5, seed=4) for name in ('city', 'rain'))
    later = ['update', tmp_path / 'new', '--data', rain, '--name', 'rain', '--work-dir', tmp_path / 'next']
    assert '--check-data night=PATH' in refused(*later, '--check-data', f'city={city}')
    assert mmclad(*later, '--check-data', f'city={city}', f'night={night / "drive.mp4"}').status == 0
    assert [line['domain'] for line in read(tmp_path / 'next/gate.json')['kept_lines'] if not line['name']] == ['night']


def test_all_parts_resume_exactly_and_notice_other_footage(mmclad, refused, city_run, night, tmp_path):
    footage = shutil.copytree(night / 'filmed' / 'images', tmp_path / 'frames')
    flags = ['--unlabelled', footage, '--data', night / 'labelled', '--resume', '--cfg-options', PARTS]
    assert mmclad(*update(city_run, tmp_path / 'whole', *flags)).status == 0
    assert read(tmp_path / 'whole' / 'gate.json')['gain_measured']

    stopped = update(city_run, tmp_path / 'stopped', *flags)
    assert mmclad(*stopped, PROBE_AT='step 1 1', PROBE_DO='SIGTERM').status == 143
    (footage / 'frame_000000.jpg').rename(tmp_path / 'away.jpg')
    assert 'the footage of "night" changed' in refused(*stopped)
    (tmp_path / 'away.jpg').rename(footage / 'frame_000000.jpg')
    assert mmclad(*stopped).status == 0
    assert same_weights(tmp_path / 'stopped', tmp_path / 'whole')


@pytest.mark.slow
def test_two_ranks_agree_and_resume_bit_equal(city_run, night, tmp_path):
    flags = ['--unlabelled', night / 'drive.mp4', '--val-data', night / 'labelled', '--resume', '--cfg-options', PARTS]
    ranks = without_supervisor(update(city_run, tmp_path / 'whole', *flags), PROBE_DIR=tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert same_weights(tmp_path / 'after-1-rank0.pth', tmp_path / 'after-1-rank1.pth')
    assert read(tmp_path / 'whole' / 'results.json')['columns'] == ['city', 'night']
    without_supervisor(update(city_run, tmp_path / 'killed', *flags), PROBE_AT='step 1 3', PROBE_DO='SIGKILL')
    assert without_supervisor(update(city_run, tmp_path / 'killed', *flags))[0].returncode == 0
    assert same_weights(tmp_path / 'killed', tmp_path / 'whole')


@pytest.mark.parametrize(('kind', 'flags'), [('detr', []), ('rt_detr', ['--no-images'])])
def test_hub_detectors(mmclad, night, tmp_path, kind, flags):
    save_model(kind, tmp_path / 'model')
    train = ['train', tmp_path / 'model', '--data', night / 'labelled', '--work-dir', tmp_path / 'day', '--limit', 2]
    assert mmclad(*train, '--name', 'day').status == 0
    done = mmclad(
        *update(tmp_path / 'day', tmp_path / 'new', '--unlabelled', night / 'drive.mp4', '--limit', 6, *flags)
    )
    assert done.status == 0, done.err
    assert not same_weights(tmp_path / 'new', tmp_path / 'day')
    assert ('No labelled image holds the model' in done.err) == bool(flags)


def test_a_scenario_picks_its_footage_by_tags_and_works_with_adapters(mmclad, scenes, tmp_path):
    records = read(annotations(scenes, 'val'))['images']
    tags = write(tmp_path / 'tags.json', [dict(record, file_name=f'a\\{record["file_name"]}') for record in records])
    footage = dict(footage=str(LABELED / 'val'), tags=str(tags), with_labels=False)
    methods = "methods=[dict(type='MeanTeacher',thresholds=(0,0)),dict(type='Adapters')]"
    options = ['scenario.order=[city,night]', f'scenario.tasks.2.unlabelled={footage}', methods]
    done = mmclad(*train_arguments(scenes, tmp_path / 'run', '--cfg-options', *options), PROBE_DIR=tmp_path)
    assert done.status == 0, done.err
    shown = mmclad('inspect', QUICK, '--data-root', scenes, '--cfg-options', *options)
    assert shown.out.splitlines()[-1].split()[:3] == ['night', 'footage', '8'] and 'no labels' not in shown.err
    seen = {name for step in steps_seen(tmp_path, 0)[7:] for name in step['files']}
    assert seen == set([record['file_name'] for record in records if record['period'] == 'Night'][:7])  # 1 is val


def test_mistakes_are_refused_before_training(refused, scenes, city_run, night, tmp_path):
    new, video = tmp_path / 'new', night / 'drive.mp4'
    assert 'Give --data, --unlabelled or both' in refused(*update(city_run, new))
    assert 'needs labelled --data' in refused(*update(city_run, new, '--unlabelled', video, '--add-classes'))
    assert 'does not exist' in refused(*update(city_run, new, '--unlabelled', tmp_path / 'absent'))
    assert 'Give other footage' in refused(*update(city_run, new, '--unlabelled', city_run / 'check'))
    assert 'Add MeanTeacher' in refused(*update(city_run, new, '--unlabelled', video, '--cfg-options', 'methods=[]'))
    first = f'scenario.tasks.0.unlabelled={dict(footage=str(video), with_labels=False)}'
    assert 'needs labels' in refused(*train_arguments(scenes, new, '--cfg-options', first))
    assert not list(new.rglob('*.pth'))


@pytest.mark.slow
def test_the_demo_goes_through_the_loop(mmclad, monkeypatch, tmp_path):
    def briefly(words):
        return run_command([*words, '--limit', '6'] if words[0] in ('train', 'update') else words)

    for name, value in dict(run_command=briefly, _FRAMES=10, _PICKS=3).items():
        monkeypatch.setattr(f'mmclad.cli.demo.{name}', value)
    done = mmclad('demo', '--loop', '--work-dir', tmp_path)
    assert done.status == 0, done.err
    assert re.findall(r'^\$ mmclad (\w+)', done.out, re.MULTILINE) == ['train', 'train', 'select', 'update', 'test']
    images = read(tmp_path / 'loop' / 'labelled.json')['images']
    assert len(images) == 3
    for image in images:  # each pick has the boxes of the scene that it shows
        drawn = tmp_path / 'loop' / 'drive-scenes' / LABELED / 'val' / f'generated_val_{image["id"]:05}.jpg'
        picked = tmp_path / 'loop' / 'to-label' / 'images' / Path(image['file_name']).name
        assert cv2.PSNR(cv2.imread(str(drawn)), cv2.imread(str(picked))) > 28
