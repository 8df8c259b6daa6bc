import shutil

import pytest
from support import LABELED, annotations, edit, read, train_arguments


@pytest.fixture
def refusal(refused, own_scenes, tmp_path):
    """The message that refuses a run before its first step."""

    def call(*options, root=own_scenes):
        flags = ['--cfg-options', *options] if options else []
        message = refused(*train_arguments(root, tmp_path / 'run', *flags), PROBE_DIR=tmp_path)
        assert not (tmp_path / 'steps-0.jsonl').exists()
        return message

    return call


def test_a_missing_root_leaves_no_folder(refusal, tmp_path):
    assert 'nowhere is not a folder' in refusal(root=tmp_path / 'nowhere')
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize('image', ['val/generated_val_00020.jpg', 'test/generated_test_00020.jpg'])
def test_a_missing_image_of_the_last_task(refusal, own_scenes, image):
    (own_scenes / LABELED / image).unlink()
    assert image in refusal()


def test_cut_off_json(refusal, own_scenes):
    path = annotations(own_scenes, 'val')
    path.write_bytes(path.read_bytes()[:500])
    assert 'instance_val.json is not valid JSON' in refusal()


def test_a_training_image_copied_into_test(refusal, own_scenes):
    image = read(annotations(own_scenes, 'train'))['images'][0]
    shutil.copy(own_scenes / LABELED / 'train' / image['file_name'], own_scenes / LABELED / 'test')
    edit(annotations(own_scenes, 'test'), lambda content: content['images'][0].update(file_name=image['file_name']))
    assert f'{image["file_name"]} is in both the train split' in refusal()


@pytest.mark.parametrize(
    ('option', 'cause'),
    [
        ('scenario.tasks.3.where.weather=Snowy', 'Rainy (8)'),
        ('scenario.classes=[Car,Boat]', 'Boat, which no annotation file lists'),
        ('optim_wrapper.optimiser.lr=1', 'Did you mean "optimizer"'),
        ('train_dataloader.batch_size=3', 'multiple of 2'),
        ('model.backbone.type=RezNet', 'RezNet'),
        ('model.rpn_head.in_channels=8', 'The model cannot predict'),
        ('train_pipeline.2.type=Flipp', 'train_pipeline'),
        ('test_pipeline.1.type=Resise', 'test_pipeline'),
        ('optim_wrapper.optimizer.type=Adamm', 'optim_wrapper'),
        ('param_scheduler.0.start_factor=7', 'param_scheduler'),
        ('custom_imports.imports=[absent_package]', 'absent_package'),
        ("model.backbone={'type':'ResNet','depth':18,'frozen_stage':1}", 'Did you mean "frozen_stages"'),
        ("methods=[{'type':'Replay','capacty':9}]", 'Did you mean "capacity"'),
        ("param_scheduler=[{'type':'ReduceOnPlateauLR'}]", 'would never act'),
        ("model.roi_head.mask_head={'type':'FCNMaskHead'}", 'Set model.roi_head.mask_head to None'),
        ('load_from=absent.pth', 'absent.pth does not exist'),
    ],
)
def test_a_mistake_in_the_config(refusal, option, cause):
    assert cause in refusal(option)


def test_a_refused_start_does_not_block_the_corrected_one(refusal, mmclad, own_scenes, tmp_path):
    refusal('param_scheduler.0.start_factor=7')
    assert mmclad(*train_arguments(own_scenes, tmp_path / 'run', '--limit', 1)).status == 0


@pytest.mark.parametrize(('workers', 'kept_bytes'), [(0, 0), (1, 300), (0, 3000)])
def test_an_unreadable_image_is_named_before_the_first_step(refused, mmclad, own_scenes, tmp_path, workers, kept_bytes):
    image = own_scenes / LABELED / 'val' / 'generated_val_00003.jpg'
    whole = image.read_bytes()
    image.write_bytes(whole[:kept_bytes])
    train = train_arguments(own_scenes, tmp_path / 'run', '--cfg-options', f'train_dataloader.num_workers={workers}')
    assert str(image) in refused(*train)
    assert not (tmp_path / 'run').exists()
    image.write_bytes(whole)
    assert mmclad(*train).status == 0


def test_an_image_of_another_size_whose_boxes_fit_both_sizes(refused, own_scenes, tmp_path):
    edit(annotations(own_scenes, 'train'), lambda content: content['images'][0].update(width=320, height=192))
    assert 'is 160x96, but is labelled as 320x192' in refused(*train_arguments(own_scenes, tmp_path / 'run'))
