"""Pictures with boxes drawn on them are never taken for footage."""

import shutil

import pytest
from PIL import Image
from support import LABELED, shared

from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.pictures import Mark, draw, drawn_among, with_originals
from mmclad.errors import InputError


def table(*images):
    return FrameTable(['car'], [1], [Frame.unlabelled(number, image) for number, image in enumerate(images)])


def test_the_original_takes_a_pictures_place_unless_it_is_gone_or_changed(scenes, tmp_path):
    first, second = sorted((scenes / LABELED / 'val').iterdir())[:2]
    original = shutil.copy(first, tmp_path / 'a.jpg')
    draw(original, [], picture := tmp_path / 'found/pictures/a.jpg', '../../a.jpg')
    assert [frame.path for frame in with_originals(table(picture, second), tmp_path).frames] == [original, second]
    shutil.copy(second, original)
    with pytest.raises(InputError, match=r'1 images .* boxes drawn on them'):
        with_originals(table(picture, second), tmp_path)


@pytest.mark.parametrize('quality', ['keep', 95])
@pytest.mark.parametrize('size', [(160, 96), (1280, 720)])
def test_a_picture_without_its_comment_is_known_by_its_caption(scenes, tmp_path, size, quality):
    pictures = [tmp_path / f'{label}.jpg' for label in range(7)]
    for label, image in enumerate(sorted((scenes / LABELED / 'val').iterdir())[:7]):
        Image.open(image).resize(size).save(tmp_path / 'clean.jpg', quality=90)
        mark = Mark([20.3 + label, 5.7 * label, 40, 30], label, ['bus 0.71', 'car 1.00'][label % 2])
        draw(tmp_path / 'clean.jpg', [mark], tmp_path / 'a.jpg')
        Image.open(tmp_path / 'a.jpg').save(pictures[label], quality=quality, comment=b'')
        assert b'mmclad' not in pictures[label].read_bytes()
    assert drawn_among([*pictures, tmp_path / 'clean.jpg']) == pictures


def test_no_real_photo_passes_for_a_picture():
    photos = [*sorted((shared('bdd-mini') / 'val').iterdir())[:40], *sorted(shared('coco-sample').rglob('*.jpg'))[:40]]
    assert not [photo for photo in photos if drawn_among([photo])]
