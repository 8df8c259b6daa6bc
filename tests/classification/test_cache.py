from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmclad.classification import crops as cutting
from mmclad.classification.crops import Crop, CropImages
from mmclad.config.schema import StreamSpec


def paint(path, red):
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :20, 0], pixels[:, 20:, 2] = red, 200
    Image.fromarray(pixels).save(path)


@pytest.fixture
def crops(tmp_path):
    """The left, red halves of five frames, and then their right, blue ones."""
    for number in range(5):
        paint(tmp_path / f'{number}.bmp', 10 * number)
    return [Crop(tmp_path / f'{number}.bmp', (x, 0, x + 20, 20), 0, '') for x in (0, 20) for number in range(5)]


@pytest.fixture
def decoded(monkeypatch):
    names, open_rgb = [], cutting.open_rgb
    monkeypatch.setattr(cutting, 'FRAMES_PER_SHARD', 2)
    monkeypatch.setattr(cutting, 'open_rgb', lambda path: names.append(path.stem) or open_rgb(path))
    return names


@pytest.fixture
def spec(tmp_path):
    return StreamSpec(size=8, cache_dir=str(tmp_path / 'cache'))


def colours(images):
    return [images[index][4, 4].tolist() for index in range(len(images))]


def test_each_frame_is_decoded_once_and_never_again(crops, spec, decoded):
    for _ in range(2):
        assert colours(CropImages(crops, spec)) == [[10 * number, 0, 0] for number in range(5)] + [[0, 0, 200]] * 5
        assert sorted(decoded) == list('01234')


def test_a_changed_box_image_or_size_is_noticed(crops, spec, decoded):
    CropImages(crops, spec)
    assert colours(CropImages([replace(crops[0], square=(20, 0, 40, 20)), *crops[1:]], spec))[0] == [0, 0, 200]
    paint(crops[4].image, 99)
    assert colours(CropImages(crops, spec))[4] == [99, 0, 0]
    assert CropImages(crops, spec.model_copy(update=dict(size=12)))[0].shape == (12, 12, 3)


def test_an_interrupted_build_goes_on_and_a_cut_off_shard_is_rebuilt(crops, spec, decoded, tmp_path):
    def stop(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CropImages(crops, spec, stop)
    whole = colours(CropImages(crops, spec))
    assert sorted(decoded) == list('01234')
    for shard in (tmp_path / 'cache').iterdir():
        shard.write_bytes(shard.read_bytes()[:200])
    assert colours(CropImages(crops, spec)) == whole
