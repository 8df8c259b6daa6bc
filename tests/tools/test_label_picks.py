import json
import sys

import pytest

from tools.label_picks import main


@pytest.fixture
def label(tmp_path, monkeypatch):
    images = [dict(id=number, file_name=f'{number}.jpg') for number in range(20)]
    boxes = [dict(id=number, image_id=number // 2) for number in range(40)]
    (tmp_path / 'all.json').write_text(json.dumps(dict(images=images, annotations=boxes)))
    picks = [dict(file_name=f'images/{number}.jpg') for number in (7, 3, 11)]
    (tmp_path / 'annotations.json').write_text(json.dumps(dict(images=picks)))
    monkeypatch.chdir(tmp_path)

    def box_ids(*flags):
        monkeypatch.setattr(sys, 'argv', ['label_picks.py', 'all.json', 'some.json', *flags])
        main()
        return [box['id'] for box in json.loads((tmp_path / 'some.json').read_text())['annotations']]

    return box_ids


def test_the_best_picks_get_their_labels(label, capsys):
    assert label('--picks', '.', '--count', '2') == [6, 7, 14, 15]
    with pytest.raises(SystemExit):
        label('--picks', '.', '--count', '4')
    assert 'labels for 3 of the 4 frames' in capsys.readouterr().err


def test_more_random_frames_include_the_fewer(label):
    assert set(label('--count', '3')) < set(label('--count', '9')) != set(label('--count', '9', '--seed', '1'))
