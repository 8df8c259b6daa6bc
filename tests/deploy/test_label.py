"""``label``, and updates that learn from a teacher."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from footage import export_footage
from forked import without_supervisor
from PIL import Image
from probes import steps_seen
from pycocotools.coco import COCO
from squares import Squares, write_squares
from support import edit, read, same_weights, write
from videos import write_video

from mmclad import api
from mmclad.datasets.images import open_rgb

CLASSES = ['Pedestrian', 'Cyclist', 'Car', 'Truck', 'Tram', 'Tricycle']


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))


@pytest.fixture(scope='module')
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp('squares'))


@pytest.fixture(scope='module')
def night(tmp_path_factory):
    root = tmp_path_factory.mktemp('night')
    export_footage(root / 'pool', 'night', 10, seed=2)
    export_footage(root / 'val', 'night', 5, seed=1)
    return root


class Knowing:
    """Knows the objects of some generated scenes, by their pixels, and counts the images that it is shown."""

    def __init__(self, *label_files, fails_after=None):
        self.classes = ['person', *CLASSES[1:]]
        self.calls = 0
        self._fails_after = fails_after
        self._known = {}
        for file in label_files:
            content = read(file)
            for image in content['images']:
                boxes = [box for box in content['annotations'] if box['image_id'] == image['id']]
                path = next(file.parents[1].rglob(image['file_name']))
                found = [np.add(box['bbox'], 0.3) for box in boxes], [0.9] * len(boxes)
                key = np.asarray(open_rgb(path)).tobytes()
                self._known[key] = api.Boxes.from_xywh(*found, [box['category_id'] - 1 for box in boxes])

    def __call__(self, images):
        if self.calls == self._fails_after:
            raise KeyboardInterrupt
        self.calls += len(images)
        return [self._known.get(image.tobytes(), api.Boxes()) for image in images]


@pytest.fixture
def teacher_of(scenes, night):
    files = [
        scenes / 'SSLAD-2D/labeled/annotations/instance_train.json',
        night / 'pool/annotations/instances_default.json',
    ]
    return lambda **keywords: Knowing(*files, **keywords)


def test_the_folder_has_clean_frames_and_a_coco_file_that_says_whose_it_is(squares, tmp_path):
    result = api.label(
        Squares(['car', '<b>person']), squares, teacher=Squares(blind_to='car'), classes='person', out=tmp_path
    )
    coco = COCO(tmp_path / 'annotations.json')
    assert (coco.dataset['info']['origin'], len(coco.imgs), len(coco.anns), result.images) == ('teacher', 25, 25, 25)
    x, y, _, _ = read(squares / 'labels.json')['annotations'][1]['bbox']
    assert {key: coco.anns[1][key] for key in ('bbox', 'score', 'iscrowd')} == dict(
        bbox=[x + 2, y, 27, 32], score=0.9, iscrowd=0
    )
    assert (tmp_path / 'images/0-00.png').read_bytes() == (squares / '0-00.png').read_bytes()
    assert len(read(tmp_path / 'label-studio-tasks.json')) == 25
    assert result.per_class.person.precision is None
    assert 'thresholds are unmeasured' in (tmp_path / 'report.html').read_text()


def test_labelled_images_measure_each_class_and_keep_a_poor_teacher_out(squares, tmp_path):
    class Ghosts(Squares):
        pass

    checks = write_squares(tmp_path / 'checks', seed=1)
    teacher = Ghosts(blind_to='car', sees_ghosts=True)
    result = api.label(Squares(blind_to='person'), squares, teacher=teacher, check_data=checks, out=tmp_path / 'out')
    figures = {
        name: (row['labelled_by'], row['precision'], row['recall'], row['boxes'])
        for name, row in result['per_class'].items()
    }
    assert figures == dict(car=(['Squares'], 100, 100, 25), person=(['Ghosts'], 100, 100, 25))


def test_faint_boxes_are_crowds_and_their_frames_come_first_on_the_page(squares, tmp_path):
    class Hesitant:
        classes = ('<b>car',)

        def __call__(self, images):
            odd = np.asarray(open_rgb(squares / '0-07.png'))
            corners = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
            return [api.Boxes(corners, [0.99, 0.4 * (image == odd).all(), 0.1], [0, 0, 0]) for image in images]

    api.label(Hesitant(), squares, out=tmp_path)
    crowds = [box for box in read(tmp_path / 'annotations.json')['annotations'] if box['iscrowd']]
    assert [(box['image_id'], box['score']) for box in crowds] == [(8, 0.4)]
    page = (tmp_path / 'report.html').read_text()
    assert page.index('0-07.png') < page.index('0-00.png')
    assert '<b>car' not in page


def test_existing_labels_are_completed_and_keep_every_box(squares, tmp_path):
    data = Path(shutil.copytree(squares, tmp_path / 'data'))
    cars = [box for box in read(data / 'labels.json')['annotations'] if box['category_id'] == 0]
    edit(data / 'labels.json', lambda content: content.update(annotations=cars))
    api.label(Squares(sees_ghosts=True), data=data, out=tmp_path / 'out')
    boxes = read(tmp_path / 'out/annotations.json')['annotations']
    assert [box['bbox'] for box in boxes if box['category_id'] == 1] == [box['bbox'] for box in cars]
    assert [box['category_id'] for box in boxes if 'score' in box] == [2] * 25
    assert api.test(Squares(), data=data).scores[0][0]['per_class']['car']['mAP50'] == 100  # they are still labels


def test_a_video_is_thinned_and_its_boxes_have_tracks(tmp_path):
    pytest.importorskip('trackers')

    class Bright:
        classes = ('car',)
        calls = 0

        def __call__(self, images):
            self.calls += len(images)
            places = (np.nonzero(image[..., 1] > 200) for image in images)
            return [api.Boxes([[x.min(), y.min(), x.max(), y.max()]], [0.9], [0]) for y, x in places]

    pictures = np.zeros((100, 96, 240, 3), np.uint8)
    for at, picture in enumerate(pictures):  # it drives for five seconds, and then stands
        cv2.rectangle(picture, (3 * min(at, 50), 20), (3 * min(at, 50) + 60, 70), (255, 255, 255), -1)
    result = api.label(teacher := Bright(), write_video(tmp_path / 'drive.mp4', pictures), out=tmp_path / 'out')
    content = read(tmp_path / 'out/annotations.json')
    assert [image['frame'] for image in content['images']] == list(range(0, 55, 5))
    assert (result.frames, len(list((tmp_path / 'out/images').iterdir()))) == (20, 11)
    assert teacher.calls <= 20
    assert {box['track_id'] for box in content['annotations']} == {1}


def test_a_stopped_job_goes_on_where_it_was(teacher_of, night, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        api.label(teacher_of(fails_after=8), night / 'pool/images', out=tmp_path / 'out')
    assert not (tmp_path / 'out').exists()
    for calls in (1 + 2, 10):  # one image shows that it is the same. A finished job leaves nothing of it
        api.label(teacher := teacher_of(), night / 'pool/images', out=tmp_path / 'out')
        assert teacher.calls == calls
    assert len(read(tmp_path / 'out/annotations.json')['annotations']) == len(
        read(next(night.glob('pool/*/*.json')))['annotations']
    )


def test_a_teacher_that_was_mended_after_a_stop_starts_again(teacher_of, night, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        api.label(teacher_of(fails_after=8), night / 'pool/images', out=tmp_path / 'out')
    api.label(Knowing(), night / 'pool/images', out=tmp_path / 'out')
    assert read(tmp_path / 'out/annotations.json')['annotations'] == []


def test_the_command_prints_each_class_and_pays_for_a_run_once(mmclad, city_run, night, tmp_path):
    command = 'label', city_run, night / 'pool/images', '--out', tmp_path / 'out'
    done = mmclad(*command, PROBE_DIR=tmp_path)
    assert (done.status, done.out.split()[:6]) == (0, ['class', 'labelled', 'by', 'threshold', 'precision', 'recall'])
    cached = {file: file.stat().st_mtime_ns for file in (tmp_path / 'cache').rglob('*.npy')}
    assert list(json.loads(mmclad(*command, '--json').out)['per_class']) == CLASSES
    assert len(cached) > 10
    assert cached == {file: file.stat().st_mtime_ns for file in (tmp_path / 'cache').rglob('*.npy')}


@pytest.mark.slow
def test_two_ranks_write_what_one_does(mmclad, city_run, night, tmp_path):
    command = ['label', city_run, night / 'pool/images', '--out']
    ranks = without_supervisor([*map(str, command), str(tmp_path / 'two')], XDG_CACHE_HOME=tmp_path / 'other')
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert mmclad(*command, tmp_path / 'one').status == 0
    one, two = (read(tmp_path / name / 'annotations.json') for name in ('one', 'two'))
    assert (one['images'], one['info']) == (two['images'], two['info'])
    assert len(list((tmp_path / 'other').rglob('*.npy'))) == len(list((tmp_path / 'cache').rglob('*.npy')))
    ranks = without_supervisor([*map(str, command), str(tmp_path / 'three'), '--classes', 'ghost'])
    assert [rank.returncode for rank in ranks] == [2, 2], ranks


@pytest.mark.parametrize(
    ('keywords', 'cause'),
    [
        (dict(classes=['car', 'cone']), 'No model here knows cone'),
        (dict(teacher=Squares(['dog'])), 'knows none of car, person'),
        (dict(footage=()), 'Give footage'),
    ],
)
def test_a_mistake_is_refused(squares, tmp_path, keywords, cause):
    with pytest.raises(api.InputError, match=cause):
        api.label(Squares(), **dict(footage=squares, out=tmp_path / 'out') | keywords)
    assert not (tmp_path / 'out').exists()


def update(city_run, work_dir, **keywords):
    return api.update(city_run, name='night', work_dir=work_dir, max_drop=100, **keywords)


def test_an_update_learns_from_a_teacher_whose_labels_check_nothing(city_run, night, teacher_of, tmp_path, monkeypatch):
    monkeypatch.setenv('PROBE_DIR', str(tmp_path))
    run = update(city_run, tmp_path / 'run', unlabelled=night / 'pool/images', teacher=teacher_of())
    assert any(name.startswith('frame_') for step in steps_seen(tmp_path, 0) for name in step['files'])
    assert 'MeanTeacher' not in [method['type'] for method in read(run.path / 'config.json')['config']['methods']]
    assert (run.gate.gain_measured, run.matrix[1][1]) == (False, None)
    assert not any(image['boxes'] for image in read(run.path / 'check/domain-1.json')['images'])
    remembered = read(run.path / 'memory/memory.json')['tasks']['night']
    assert {(image['origin'], bool(image['boxes'])) for image in remembered} == {('model', True)}
    assert 'What the teacher taught in night' in (run.path / 'report.html').read_text()

    # Its folder serves another update as it is.
    again = update(city_run, tmp_path / 'again', unlabelled=run.path / 'labels')
    assert same_weights(run.path, again.path)
    assert read(again.path / 'predictions/taught-1.json') == read(run.path / 'predictions/taught-1.json')
    for keywords in (dict(data=run.path / 'labels'), dict(data=night / 'val', val_data=run.path / 'labels')):
        with pytest.raises(api.InputError, match='never count as the truth'):
            update(city_run, tmp_path / 'refused', reviewed=True, **keywords)
    with pytest.raises(api.InputError, match='never count as the truth'):
        api.gate(city_run, run, data=run.path / 'labels', reviewed=True)


def test_corrected_frames_come_back_as_a_persons_labels_beside_the_rest(city_run, night, teacher_of, tmp_path):
    api.label(city_run, night / 'pool/images', teacher=teacher_of(), out=tmp_path / 'labels')
    export = dict(read(tmp_path / 'labels/annotations.json'), info={})
    for box in export['annotations']:
        del box['score']
        box['bbox'][0] += 2 * (box['image_id'] <= 3)
    write(tmp_path / 'labels/export.json', export)
    run = update(city_run, tmp_path / 'run', unlabelled=tmp_path / 'labels', val_data=night / 'val')
    taught = [image['file_name'] for image in read(run.path / 'predictions/taught-1.json')['images']]
    assert taught == [f'frame_{number:06}.jpg' for number in range(3, 10)]
    remembered = read(run.path / 'memory/memory.json')['tasks']['night']
    assert {image['source'] for image in remembered} <= {f'frame_{number:06}.jpg' for number in range(3)}
    assert not any('origin' in image for image in remembered)


def test_without_images_the_run_keeps_only_the_boxes(city_run, night, teacher_of, tmp_path):
    keywords = dict(unlabelled=night / 'pool/images', val_data=night / 'val', no_images=True)
    run = update(city_run, tmp_path / 'run', teacher=teacher_of(), **keywords)
    assert not [*run.path.rglob('*.jpg'), *run.path.glob('labels*')]
    assert len(read(run.path / 'predictions/taught-1.json')['images']) == 10


def test_a_resumed_update_does_not_ask_the_teacher_again(city_run, night, teacher_of, tmp_path, monkeypatch):
    keywords = dict(unlabelled=night / 'pool/images', val_data=night / 'val', resume=True)
    with monkeypatch.context() as patch, pytest.raises(api.MmcladError, match='SIGTERM'):
        patch.setenv('PROBE_AT', 'step 1 2')
        patch.setenv('PROBE_DO', 'SIGTERM')
        update(city_run, tmp_path / 'run', teacher=teacher_of(), **keywords)
    with pytest.raises(api.InputError, match='already holds a run'):
        update(city_run, tmp_path / 'run', teacher=teacher_of(fails_after=0), **keywords | dict(resume=False))
    assert update(city_run, tmp_path / 'run', teacher=teacher_of(fails_after=0), **keywords).gate.gain_measured


def test_a_folder_that_lacks_a_class_is_refused(city_run, night, teacher_of, tmp_path):
    api.label(teacher_of(), night / 'pool/images', classes='Car,Truck', out=tmp_path / 'labels')
    with pytest.raises(api.InputError, match='Nobody looked for Pedestrian, Cyclist, Tram, Tricycle'):
        update(city_run, tmp_path / 'run', unlabelled=tmp_path / 'labels')
    with pytest.raises(api.InputError, match='labelled already'):
        update(city_run, tmp_path / 'run', unlabelled=tmp_path / 'labels', teacher=teacher_of())


def test_a_teacher_that_finds_nothing_stops_an_update_that_has_nothing_else(city_run, night, tmp_path, caplog):
    api.label(Knowing(), night / 'pool/images', out=tmp_path / 'labels')
    with pytest.raises(api.InputError, match='sure of no object'):
        update(city_run, tmp_path / 'run', unlabelled=tmp_path / 'labels')
    assert update(city_run, tmp_path / 'run', unlabelled=tmp_path / 'labels', data=night / 'val').gate.gain_measured
    assert 'so it teaches nothing' in caplog.text


def test_without_a_teacher_the_plan_names_some(mmclad, city_run, night, tmp_path):
    done = mmclad(
        'update', city_run, '--unlabelled', night / 'pool/images', '--name', 'night', '--work-dir', tmp_path / 'run'
    )
    assert '--teacher hf://facebook/detr-resnet-50 hf://google/owlvit-base-patch32' in done.err


@pytest.mark.parametrize('kind', ['owlvit', 'owlv2', 'grounding-dino'])
def test_an_open_vocabulary_model_finds_what_transformers_does(kind, tmp_path):
    hub_models = pytest.importorskip('hub_models')
    from mmclad.deploy.teachers import open_teacher

    folder = hub_models.save_open_vocabulary_model(kind, tmp_path / 'model')
    image = np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8)
    (ours,) = open_teacher(folder, ['Car', 'traffic_cone'])([image])
    corners, scores, labels = hub_models.their_prompted_detections(folder, image, ['car', 'traffic cone'])
    np.testing.assert_allclose(ours.scores, scores, atol=1e-6)
    np.testing.assert_allclose(ours.xyxy, corners, atol=1e-2)
    assert ours.labels.tolist() == labels

    Image.fromarray(image).save(tmp_path / 'image.png')
    with pytest.raises(api.InputError, match='--classes'):
        api.label(folder, tmp_path / 'image.png', out=tmp_path / 'out')
    assert list(api.label(folder, tmp_path / 'image.png', classes='cone', out=tmp_path / 'out').per_class) == ['cone']
