"""`diff`, its page in a real browser, and `gate --answers`."""

import shutil

import cv2
import pytest
from footage import export_footage
from squares import Squares, write_squares
from support import read, train_arguments, write
from videos import write_video

from mmclad import api
from mmclad.cli import main

ODD_CLASS = '</script><b>ambulance'


class Old(Squares):
    def __init__(self):
        super().__init__(blind_to='person', sees_ghosts=True)


@pytest.fixture(scope='module')
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp('squares'))


def answer(folder, is_yes):
    questions = read(folder / 'questions.json')['questions']
    return write(folder / 'answers.json', dict(answers={question['id']: is_yes(question) for question in questions}))


def is_square(question):
    return question['bbox'][2] > 20


def test_the_answers_tell_what_was_found_and_what_was_false(squares, tmp_path):
    diff = api.diff(Old(), Squares(), squares, questions=999, out=tmp_path)
    assert diff['per_class'] == dict(car=dict(gained=0, lost=25), person=dict(gained=25, lost=0))
    assert (diff.frames, diff.flicker, len(diff.questions)) == (25, None, 50)
    assert all(question.keys() == {'id', 'file_name', 'bbox', 'class'} for question in diff.questions)
    gate = api.gate(Old(), Squares(), answers=answer(tmp_path, is_square))
    assert gate.review.found == dict(difference=25, low=25, high=25)
    assert (gate.review.false_alarms.difference, gate.verdict) == (-25, 'passed')
    with pytest.raises(api.InputError, match='the other way round'):
        api.gate(Squares(), Old(), answers=tmp_path / 'answers.json')

    api.diff(Squares(), Old(), squares, questions=20, out=tmp_path)
    gate = api.gate(Squares(), Old(), answers=answer(tmp_path, is_square), data=squares, max_drop=2)
    assert (gate.review.found.difference, gate.review.answered, gate.passed) == (-25, 20, False)
    assert [line.name for line in gate.lines if line.failed] == [None, 'car', 'person']


def test_a_video_is_asked_about_by_track(squares, tmp_path):
    for number in range(2):
        write_video(tmp_path / f'{number}.mp4', [cv2.imread(str(squares / f'0-0{number}.png'))] * 6)
    diff = api.diff(Squares(blind_to='person'), Squares(), tmp_path, out=tmp_path / 'review')
    assert (diff.per_class.person.gained, diff.flicker.new.percent) == (12, 0)
    assert sorted(question.video for question in diff.questions) == ['0.mp4', '1.mp4']


def test_answers_that_do_not_fit_are_refused(squares, tmp_path):
    api.diff(Old(), Squares(), squares, questions=5, out=tmp_path / 'review')
    given = read(answer(tmp_path / 'review', is_square))['answers']
    for path, content, cause in [
        ('answers.json', dict(answers=given), 'questions.json beside it'),
        ('review/other.json', dict(answers=dict(q1=True)), 'answers none of the questions'),
        ('review/other.json', dict(answers=dict.fromkeys(given, 'yes')), 'true, false or null'),
    ]:
        with pytest.raises(api.InputError, match=cause):
            api.gate(Old(), Squares(), answers=write(tmp_path / path, content))


def test_the_answers_join_an_updates_verdict_and_its_training_frames_are_never_used(mmclad, refused, scenes, tmp_path):
    day, night, review = (tmp_path / name for name in ('day', 'night', 'review'))
    options = ['scenario.order=city', 'train_cfg.max_iters=2', 'model.test_cfg.rcnn.score_thr=0']
    assert main(train_arguments(scenes, day, '--cfg-options', *options, config='demo/finetune')) == 0
    seen, other = (export_footage(tmp_path / f'drive{seed}', 'night', 5, seed) / 'images' for seed in (1, 2))
    write_video(tmp_path / 'seen.mp4', [cv2.imread(str(path)) for path in sorted(seen.iterdir())], rate=1)
    update = ['update', day, '--unlabelled', tmp_path / 'seen.mp4', '--name', 'night', '--work-dir', night]
    assert mmclad(*update, '--max-drop', 100, '--cfg-options', 'train_cfg.max_iters=4').status == 0
    (held_out,) = read(night / 'check' / 'domain-1.json')['images']

    done = mmclad(
        'diff', day, night, tmp_path / 'seen.mp4', other, '--min-score', 0.1, '--questions', 30, '--out', review
    )
    assert (done.status, 'Left out 4 frames' in done.err, 'signs, not proof' in done.out) == (0, True, True)
    asked = read(review / 'questions.json')
    assert {question['file_name'] for question in asked['questions'] if 'video' in question} <= {held_out['source']}
    assert 'all of this footage' in refused('diff', day, night, *sorted(seen.iterdir())[:4], '--out', review)

    gained = {id_ for part in asked['sampling']['strata'] if part['direction'] == 'gained' for id_ in part['weights']}
    done = mmclad('gate', day, night, '--answers', answer(review, lambda question: question['id'] in gained))
    assert (done.status, 'objects that both models miss' in done.out) == (0, True)
    assert mmclad('gate', night).status == 0
    assert (read(night / 'gate.json')['new_domain'], read(night / 'gate.json')['review']['answered']) == ('better', 30)
    assert 'By 30 answers' in (night / 'report.html').read_text()
    answer(review, lambda question: question['id'] not in gained)
    assert mmclad('gate', night, '--answers', review / 'answers.json', '--max-drop', 0.001, 'Car=100').status == 3
    assert 'objects found got worse' in mmclad('export', night, '--out', tmp_path / 'shipped').err


@pytest.fixture
def tab():
    playwright = pytest.importorskip('playwright.sync_api')
    if not (chromium := shutil.which('chromium') or shutil.which('google-chrome')):
        pytest.skip('needs Chromium on the PATH')
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()


def test_the_page_in_a_browser(squares, tmp_path, tab):
    class Renamed(Squares):
        def __call__(self, images):
            return Squares(blind_to=self.blind_to)(images)

    old, new = (Renamed(['car', ODD_CLASS], blind_to) for blind_to in ('person', None))
    diff = api.diff(old, new, squares, questions=4, out=tmp_path)
    assert not any(word in diff.path.read_text() for word in ('Renamed', 'gained', 'weights'))
    errors = []
    tab.on('pageerror', errors.append)
    tab.goto(diff.path.as_uri())
    assert tab.inner_text('#question') == f'Is this a {ODD_CLASS}?'
    picture, box = (tab.locator(query).bounding_box() for query in ('#frame img', '#frame .box'))
    drawn = [box['x'] - picture['x'], box['y'] - picture['y'], box['width'], box['height']]
    assert [side * 120 / picture['width'] for side in drawn] == pytest.approx(diff.questions[0].bbox, abs=0.2)
    dark = tab.locator('#crop').screenshot()
    tab.keyboard.press('ArrowUp')
    assert tab.locator('#crop').screenshot() != dark

    for key in ('ArrowRight', 'y', 'y', 'ArrowLeft', 'N', 'u'):
        tab.keyboard.press(key)
    tab.reload()
    assert (tab.inner_text('#count'), tab.input_value('#brightness')) == ('Question 4. 3 of 4 answered', '1.2')
    tab.click('button:has-text("Yes")')
    with tab.expect_download() as download:
        tab.click('text=Save answers.json')
    download.value.save_as(tmp_path / download.value.suggested_filename)
    ids = [question.id for question in diff.questions]
    assert read(tmp_path / 'answers.json')['answers'] == dict(zip(ids, [True, False, None, True], strict=True))
    assert (api.gate(old, new, answers=tmp_path / 'answers.json').review.unsure, errors) == (1, [])
