"""`select` and `predict` on footage, and the trip through a labelling tool."""

import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from footage import export_footage
from pycocotools.coco import COCO
from support import edit, read, train_arguments, write
from videos import write_video

from mmclad.api import Run, load_run
from mmclad.cli import main
from mmclad.datasets.footage import Footage, spool_footage
from mmclad.datasets.formats.discovery import label_sets, read_labels
from mmclad.datasets.formats.pre_labels import without_unreviewed
from mmclad.deploy import predict
from mmclad.deploy.survey import KnownImages


@pytest.fixture(scope='module')
def desk(scenes, tmp_path_factory):
    """A run that knows the city, a night drive with two equal frames of each of 8 scenes, and 6 picks of it."""
    root = tmp_path_factory.mktemp('selecting')
    export_footage(root / 'city', 'city', 12, seed=1)
    night = sorted(export_footage(root / 'night', 'night', 8, seed=2).rglob('*.jpg'))
    write_video(root / 'night drive.avi', [cv2.imread(str(image)) for image in night for _ in range(2)])
    options = ['scenario.order=city', 'train_cfg.max_iters=2', 'model.test_cfg.rcnn.max_per_img=5']
    options += ['scenario.train_fraction=0.5', 'model.test_cfg.rcnn.score_thr=0']
    assert main(train_arguments(scenes, root / 'run', '--cfg-options', *options, config='demo/finetune')) == 0
    flags = ['--count', '6', '--min-score', '0', '--out', str(root / 'picks')]
    assert main(['select', str(root / 'run'), str(root / 'night drive.avi'), *flags]) == 0
    return root


@pytest.fixture
def picks(desk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(desk / 'picks', tmp_path / 'picks')


def cvat_export(picks, path, moved=0, with_images=False):
    """As CVAT writes it: a zip without the scores. The first boxes of ``moved`` images are corrected."""
    content = read(picks / 'annotations.json')
    for box in content['annotations']:
        box.pop('score')
        box['attributes'] = dict(occluded=False, rotation=0.0)
    for image in content['images'][:moved]:
        next(box for box in content['annotations'] if box['image_id'] == image['id'])['bbox'][2] /= 2
    with zipfile.ZipFile(path, 'w') as archive:
        archive.writestr('annotations/instances_default.json', json.dumps(dict(content, info={})))
        for image in (picks / 'images').iterdir() if with_images else ():
            archive.write(image, f'images/default/{image.name}')
    return path


def boxes_read(mmclad, *flags):
    done = mmclad('inspect', '--json', '--data', *flags)
    assert done.status == 0, done.err
    (task,) = json.loads(done.out)['tasks']
    return sum(image['boxes'] for image in task['train'] + task['val'])


def test_the_picks_are_frames_of_the_video_with_the_boxes_that_the_model_finds(desk, tmp_path):
    coco, frames = COCO(desk / 'picks/annotations.json'), list(Footage([desk / 'night drive.avi']))
    spool_footage([desk / 'night drive.avi'], tmp_path, every=None, most=99)
    assert len({image['frame'] // 2 for image in coco.imgs.values()}) == 6
    assert not list((desk / 'picks').glob('.*'))
    run = load_run(desk / 'run')
    for id_, image in coco.imgs.items():
        name = image['file_name']
        assert (image['video'], image['width'], name) == ('night drive.avi', 160, frames[image['frame']].name)
        assert (desk / 'picks/images' / name).read_bytes() == (tmp_path / name).read_bytes()
        cv2.imwrite(str(tmp_path / 'frame.png'), frames[image['frame']].pixels)
        best, ours = run.predict(tmp_path / 'frame.png', min_score=0)[0][0], coco.imgToAnns[id_][0]
        assert ours['bbox'] == pytest.approx([best.x, best.y, best.width, best.height], abs=0.02)
        assert coco.cats[ours['category_id']]['name'] == best.name


def test_night_is_new_and_unseen_city_is_not(mmclad, desk, tmp_path):
    footage = desk / 'night drive.avi', desk / 'night'  # so each scene comes three times
    done = mmclad('select', desk / 'run', *footage, '--count', 20, '--out', tmp_path / 'a', '--json')
    night = json.loads(done.out)
    assert (night['novelty']['is_new'], night['novelty']['nearest'], len(night['selected'])) == (True, 'city', 8)
    assert "Picked 8 frames and not 20, of the footage's 24" in done.err
    (tmp_path / 'broken.jpg').touch()
    done = mmclad('select', desk / 'run', desk / 'city', tmp_path / 'broken.jpg', '--count', 1, '--out', tmp_path / 'b')
    assert 'The footage is not new' in done.out and 'Left out 1 images' in done.err


def test_a_run_without_images_looks_for_its_data_or_is_supplied_with_some(mmclad, desk, tmp_path):
    run = shutil.copytree(desk / 'run', tmp_path / 'run', ignore=shutil.ignore_patterns('images'))
    assert len(KnownImages.of(load_run(run), {}, tmp_path).by_domain['city']) == 7
    config = (run / 'config.json').read_text()
    (run / 'config.json').write_text(config.replace('"city"', '"later"'))  # as an update, which names only its own data
    arguments = ['select', run, desk / 'night', '--count', 2, '--json']
    done = mmclad(*arguments, '--out', tmp_path / 'a')
    assert json.loads(done.out)['novelty']['is_new'] is None and '--check-data city=PATH' in done.err
    done = mmclad(*arguments, '--out', tmp_path / 'b', '--check-data', f'City={desk / "city"}')
    assert json.loads(done.out)['novelty']['is_new'] is True


def test_select_replaces_its_own_picks_until_anyone_has_worked_on_them(mmclad, refused, desk, picks):
    arguments = ['select', desk / 'run', desk / 'night', '--count', 2, '--out']
    assert 'within the run' in refused(*arguments, desk / 'run' / 'picks')
    assert 'includes the selection' in refused('select', desk / 'run', picks, '--count', 1, '--out', picks)
    export = cvat_export(picks, picks / 'export.zip', moved=6)
    assert 'may hold reviewed labels' in refused(*arguments, picks)
    export.unlink()
    (picks / 'notes.txt').write_text('For the labellers')
    assert mmclad(*arguments, picks).status == 0
    names = [image['file_name'] for image in read(picks / 'annotations.json')['images']]
    assert sorted(path.name for path in (picks / 'images').iterdir()) == sorted(names) and len(names) == 2
    assert (picks / 'notes.txt').exists()
    edit(picks / 'annotations.json', lambda content: content.update(annotations=[]))
    assert 'already has annotations.json' in refused(*arguments, picks)


def test_pre_labels_and_pictures_go_by_each_classs_threshold(mmclad, desk, tmp_path, monkeypatch):
    everything = read(desk / 'picks/annotations.json')
    classes = [category['name'] for category in everything['categories']]
    boxes = [(classes[box['category_id'] - 1], box['score']) for box in everything['annotations']]
    commonest = Counter(name for name, _ in boxes).most_common(1)[0][0]
    scores = sorted({score for name, score in boxes if name == commonest})
    thresholds = dict.fromkeys(classes) | {commonest: (scores[0] + scores[-1]) / 2}
    monkeypatch.setattr(Run, 'thresholds', lambda *_: thresholds)
    assert mmclad('select', desk / 'run', desk / 'night drive.avi', '--count', 6, '--out', tmp_path).status == 0
    kept = [score for name, score in boxes if score >= (thresholds[name] or 0.5)]
    assert [box['score'] for box in read(tmp_path / 'annotations.json')['annotations']] == kept
    assert 0 < len(kept) < len(boxes)

    drawn = []
    monkeypatch.setattr(predict, 'draw', lambda image, marks, *_: drawn.extend(marks))
    for flags, least in (([], thresholds), (['--min-score', 1e-9], dict.fromkeys(classes, 1e-9))):
        drawn.clear()
        assert mmclad('predict', desk / 'run', desk / 'night', '--out', tmp_path, *flags).status == 0
        found = read(tmp_path / 'predictions.json')['annotations']
        wanted = [box['bbox'] for box in found if box['score'] >= (least[classes[box['category_id'] - 1]] or 0.5)]
        assert len(found) == 40 and sorted(mark.box for mark in drawn) == sorted(wanted)


def test_boxes_that_nobody_reviewed_are_refused_with_the_way_out(mmclad, refused, picks):
    for data in (picks, picks / 'annotations.json', picks / 'label-studio-tasks.json'):
        assert '--reviewed' in refused('inspect', '--data', data)
    assert boxes_read(mmclad, picks, '--reviewed') == 30
    cvat_export(picks, picks / 'export.zip')
    assert 'nobody seems to have reviewed' in refused('inspect', '--data', picks)
    assert boxes_read(mmclad, picks, '--reviewed') == 30
    cvat_export(picks, picks / 'export.zip', moved=4)
    table, _ = read_labels(label_sets(picks)[0], picks, picks)
    assert [frame.id for frame in without_unreviewed(table).frames] == [1, 2, 3, 4]


def test_pre_labels_are_known_in_a_zip_with_its_own_images_under_other_names(mmclad, refused, picks):
    content = read(picks / 'annotations.json')
    with zipfile.ZipFile('export.zip', 'w') as archive:
        for image in content['images']:
            archive.write(picks / 'images' / image['file_name'], f'{image["id"]}.jpg')
            image['file_name'] = f'{image["id"]}.jpg'
        boxes = [{key: box[key] for key in box if key != 'score'} for box in content['annotations']]
        archive.writestr('labels.json', json.dumps(dict(content, info={}, annotations=boxes)))
    shutil.rmtree(picks)
    assert 'nobody seems to have reviewed' in refused('inspect', '--data', 'export.zip')
    assert boxes_read(mmclad, 'export.zip', '--reviewed') == 30


def test_the_export_of_cvat_goes_straight_into_an_update(mmclad, refused, desk, picks):
    assert boxes_read(mmclad, cvat_export(picks, picks / 'export.zip', moved=6)) == 30
    export = cvat_export(picks, Path('task.ZIP'), moved=6, with_images=True)
    shutil.rmtree(picks)
    flags = ['--name', 'night', '--work-dir', 'new', '--max-drop', 100, '--limit', 2]
    done = mmclad('update', desk / 'run', '--data', export, *flags)
    assert done.status == 0, done.err
    export.write_bytes(export.read_bytes()[:999])
    assert 'Cannot unpack' in refused('inspect', '--data', export)


def test_label_studio_gets_the_same_boxes_and_its_export_is_read_beside_them(mmclad, picks):
    tasks, coco = read(picks / 'label-studio-tasks.json'), COCO(picks / 'annotations.json')
    control = ElementTree.parse(picks / 'label-studio-config.xml').find('RectangleLabels')
    assert [label.get('value') for label in control] == [label['name'] for label in read(picks / 'cvat-labels.json')]
    for id_, task in enumerate(tasks, 1):
        for result, box in zip(task['predictions'][0]['result'], coco.imgToAnns[id_], strict=True):
            assert (result['from_name'], result['to_name']) == (control.get('name'), control.get('toName'))
            percent = [result['value'][key] for key in ('x', 'y', 'width', 'height')]
            assert np.multiply(percent, [1.6, 0.96, 1.6, 0.96]) == pytest.approx(box['bbox'])
    for task in tasks[:5]:
        task['annotations'] = [dict(result=task['predictions'][0]['result'], was_cancelled=False)]
    write(picks / 'project-1-at-2026-01-01.json', tasks)
    assert boxes_read(mmclad, picks) == 25


def test_predict_streams_a_video_among_images(mmclad, desk, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, '_CHUNK_STILLS', 1)
    video, image = desk / 'night drive.avi', desk / 'night/images/frame_000000.jpg'
    assert mmclad('predict', desk / 'run', image, video, '--every', 0.1, '--out', tmp_path).status == 0
    found = COCO(tmp_path / 'predictions.json')
    assert found.imgs[1] == dict(id=1, file_name='night/images/frame_000000.jpg', width=160, height=96)
    assert [(image['video'], image['frame']) for image in found.dataset['images'][1:]] == [
        (video.name, number) for number in range(16)
    ]
    cv2.imwrite(str(tmp_path / 'last.png'), list(Footage([video]))[-1].pixels)
    (boxes,) = load_run(desk / 'run').predict(tmp_path / 'last.png', min_score=0)
    assert [box['score'] for box in found.imgToAnns[17]] == pytest.approx([box.score for box in boxes], abs=1e-5)
    assert (tmp_path / 'pictures/night drive_000015.jpg').is_file() and not list(tmp_path.glob('.*'))


def test_labels_that_began_as_predictions_get_the_clean_images(mmclad, refused, desk, tmp_path):
    originals = shutil.copytree(desk / 'night/images', tmp_path / 'originals')
    found = tmp_path / 'found'
    assert mmclad('predict', desk / 'run', originals, '--min-score', 0, '--out', found).status == 0
    table, _ = read_labels(label_sets(found)[0], found, found)
    assert [frame.path for frame in table.frames] == sorted(originals.iterdir())
    assert 'drawn' in refused('select', desk / 'run', found, '--count', 1, '--out', tmp_path / 'picks')
    originals.rename(tmp_path / 'moved')
    assert 'boxes drawn on them' in refused('inspect', '--data', found, '--reviewed')
    assert boxes_read(mmclad, found, '--reviewed', '--images', tmp_path / 'moved') == 40
