import shutil
from collections import defaultdict

import pytest
from PIL import Image
from support import edit, read, shared, write

from mmclad.studies.bdd_samples import FOUR_DOMAINS, NIGHTS

FRAMES = [line.split(',') for line in FOUR_DOMAINS.read_text().split()[1:]]
TAGS = dict(timeofday='daytime', weather='clear', scene='city street')
RELEASES = {
    '2018': ('labels/bdd100k_labels_images_val.json', 'person', 'motor'),
    '2020': ('labels/det_20/det_val.json', 'pedestrian', 'motorcycle'),
    'a file for each image': ('labels/100k/val', 'person', 'motor'),
}


def label(category, x1, y1, x2, y2):
    return dict(category=category, box2d=dict(x1=x1, y1=y1, x2=x2, y2=y2))


def image_file(source, name):
    return source / 'images' / '100k' / 'val' / f'{name}.jpg'


def download(source, release='2018'):
    """The sample's first three frames and another, each white in its top left quarter."""
    path, person, motor = RELEASES[release]
    lane = dict(category='lane', poly2d=[dict(vertices=[[0, 0], [9, 9]])])
    labels = [label(person, 10, 21, 110.5, 61), label('traffic sign', 0, 0, 5, 5), lane, label(motor, 1200, 0, 1290, 8)]
    names = [name for name, _ in FRAMES[:3]] + ['c0000000-00000000']
    picture = Image.new('RGB', (1280, 720))
    picture.paste('white', (0, 0, 640, 360))
    image_file(source, '').parent.mkdir(parents=True)
    for name in names:
        picture.save(image_file(source, name))
        if not path.endswith('.json'):
            write(source / path / f'{name}.json', dict(name=name, frames=[dict(objects=labels)], attributes=TAGS))
    if path.endswith('.json'):
        write(source / path, [dict(name=f'{name}.jpg', attributes=TAGS, labels=labels) for name in names])
    return source


@pytest.mark.parametrize('release', RELEASES)
def test_each_release_gives_the_same_cut(mmclad, tmp_path, release):
    download(tmp_path / 'downloads' / 'bdd100k', release)
    done = mmclad('prepare', 'bdd-mini', tmp_path / 'downloads', '--out', tmp_path / 'out')
    assert (done.status, '2 train, 1 val, 0 test, 2584 missing' in done.out) == (0, True)
    val, name = read(tmp_path / 'out' / 'annotations' / 'instance_val.json'), f'{FRAMES[2][0]}.jpg'
    assert val['images'] == [dict(id=3, file_name=name, width=640, height=360, **TAGS)]
    assert val['annotations'] == [
        dict(id=5, image_id=3, category_id=1, bbox=[5, 10.5, 50.25, 20], area=1005, iscrowd=0),
        dict(id=6, image_id=3, category_id=7, bbox=[600, 0, 40, 4], area=160, iscrowd=0),
    ]
    with Image.open(tmp_path / 'out' / 'val' / name) as image:
        assert (image.size, image.convert('L').point(lambda grey: grey > 127).getbbox()) == (
            (640, 360),
            (0, 0, 320, 180),
        )


def test_missing_frames_are_counted_and_a_later_call_adds_only_those(mmclad, tmp_path):
    source, out = download(tmp_path), tmp_path / 'sample'  # below the source, whose images have the same names
    first, lost, damaged = (image_file(source, name) for name, _ in FRAMES[:3])
    lost.unlink()
    damaged.write_bytes(first.read_bytes()[:2000])
    done = mmclad('prepare', 'bdd-mini', source, '--out', out)
    assert 'their image: 2 (' in done.err and 'their labels: 2584 (' in done.err and '2586 missing' in done.out

    written = (out / 'train' / first.name).stat().st_mtime_ns
    (out / 'train' / f'.{lost.name}.1.partial').touch()  # as a kill leaves it
    for path in (lost, damaged):
        shutil.copy(first, path)
    assert '2 train, 1 val' in mmclad('prepare', 'bdd-mini', source, '--out', out).out
    assert (out / 'train' / first.name).stat().st_mtime_ns == written
    assert {path.name for path in (out / 'train').iterdir()} == {first.name, lost.name}


@pytest.mark.parametrize('has_manifest', [True, False])
def test_corrected_labels_are_not_replaced(mmclad, refused, tmp_path, has_manifest):
    command = ['prepare', 'bdd-mini', download(tmp_path / 'source'), '--out', tmp_path / 'out']
    for _ in range(2):
        assert mmclad(*command).status == 0
        if not has_manifest:
            (tmp_path / 'out' / 'mmclad-prepare.manifest').unlink()
    edit(tmp_path / 'out' / 'annotations' / 'instance_val.json', lambda content: content['annotations'].pop())
    assert 'already has annotations/instance_val.json' in refused(*command)


def test_a_wrong_source_or_target_is_refused(refused, tmp_path):
    source, out = download(tmp_path / 'source'), tmp_path / 'out'
    assert 'is no folder' in refused('prepare', 'bdd-mini', tmp_path / 'bdd100k.zip', '--out', out)
    assert 'has no labels' in refused('prepare', 'bdd-mini', source / 'images', '--out', out)
    assert '100K Images' in refused('prepare', 'bdd-mini', source / 'labels', '--out', out)
    write(out / 'annotations' / 'instance_val.json', dict(images=[dict(file_name='mine.jpg')]))
    assert 'other labels' in refused('prepare', 'bdd-mini', source, '--out', out)


def as_downloaded(contents):
    """The frames of some COCO files, as BDD100K's own file has them."""
    frames = {}
    for content in contents:
        names, labels = {category['id']: category['name'] for category in content['categories']}, defaultdict(list)
        for box in content['annotations']:
            x, y, width, height = (2 * side for side in box['bbox'])
            labels[box['image_id']].append(label(names[box['category_id']], x, y, x + width, y + height))
        for image in content['images']:
            frames[image['file_name']] = dict(attributes={tag: image[tag] for tag in TAGS}, labels=labels[image['id']])
    # One frame has its real labels.
    for real in read(shared('label-formats') / 'bdd100k-2018' / RELEASES['2018'][0]):
        frames[real.pop('name')] = real
    return [dict(name=name, **frame) for name, frame in sorted(frames.items())]


def test_the_cut_equals_the_reference_samples(mmclad, tmp_path):
    reference, out = shared('bdd-mini').parent, tmp_path / 'out'
    files = [*reference.glob('bdd-mini/annotations/*.json'), *reference.glob('night-*/labels.json')]
    expected = {path.relative_to(reference): read(path) for path in files}
    write(tmp_path / 'source' / 'det_val.json', as_downloaded(expected.values()))
    for image in [*reference.glob('bdd-mini/*/*.jpg'), *reference.glob('night-*/**/*.jpg')]:  # as if cut already
        (out / image.relative_to(reference)).parent.mkdir(parents=True, exist_ok=True)
        (out / image.relative_to(reference)).symlink_to(image)

    done = mmclad('prepare', 'bdd-night', tmp_path / 'source', '--out', out)
    assert '1200 night-pool, 123 night-val, 393 night-test, 0 missing' in done.out
    assert {path.relative_to(out): read(path) for path in out.rglob('*.json')} == expected
    assert len(expected) == 6


def test_a_frame_of_both_samples_is_cut_into_both(mmclad, tmp_path):
    nights = dict(line.split(',') for line in NIGHTS.read_text().split()[1:])
    name = next(name for name, _ in FRAMES if nights.get(name) == 'night-val')
    write(tmp_path / 'source' / 'det_val.json', [dict(name=f'{name}.jpg', labels=[label('car', 2, 4, 22, 44)])])
    Image.new('RGB', (1280, 720)).save(tmp_path / 'source' / f'{name}.jpg')
    assert mmclad('prepare', 'bdd-night', tmp_path / 'source', '--out', tmp_path / 'out').status == 0
    cut = [path.parent.relative_to(tmp_path / 'out').as_posix() for path in (tmp_path / 'out').rglob('*.jpg')]
    assert sorted(cut) == ['bdd-mini/val', 'night-val']
    assert [box['bbox'] for box in read(tmp_path / 'out/night-val/labels.json')['annotations']] == [[1, 2, 10, 20]]
