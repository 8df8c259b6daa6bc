"""How often the host would wait for a GPU in a whole training step."""

import pytest
import torch
from support import read, small_config, train_arguments

from benchmarks.wait_counter import counting_waits


@pytest.fixture
def waits_in_a_step(mmclad, scenes, tmp_path_factory):
    def count(*options, batched=True):
        folder = tmp_path_factory.mktemp('waits')
        settings = [
            'scenario.order=[city]',
            'train_cfg.max_iters=2',
            f'tuning={dict(cpu=False, batched=batched)}',
            f'custom_hooks={[dict(type="WaitCountHook", out=str(folder / "waits.json"))]}',
        ]
        flags = ['--limit', 8, '--cfg-options', *settings, *options]
        done = mmclad(*train_arguments(scenes, folder / 'run', *flags, config='demo/finetune'))
        assert done.status == 0, done.err
        return sum(read(folder / 'waits.json').values())

    return count


@pytest.mark.parametrize('images', [2, 8])
def test_the_batched_step_waits_as_often_whatever_the_batch(waits_in_a_step, images):
    assert waits_in_a_step(f'train_dataloader.batch_size={images}') == 3  # suppression, clip_grad and the log


def test_a_cascades_step_waits_a_few_times_where_the_stock_one_waits_a_hundred(waits_in_a_step):
    cascade = small_config('cascade-rcnn_r50')
    cascade.backbone = dict(type='SwinTransformer', embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2))
    assert waits_in_a_step(f'model={cascade.to_dict()}', 'train_dataloader.batch_size=2') <= 10
    assert waits_in_a_step('train_dataloader.batch_size=2', batched=False) > 100


@pytest.mark.parametrize(
    ('code', 'count'),
    [
        ('x.sum().item(), bool(x[0]), torch.equal(x, x)', 3),
        ('x.tolist(), x.cpu().tolist()', 2),
        ('x.nonzero(), x.unique(), x.masked_select(x > 0), x.long().bincount(), torch.where(x > 0)', 5),
        ('x[x > 0].sum().backward()', 2),
        ('x[[0, 1]], x[host], x.new_tensor([1]), torch.tensor([1], device=x.device)', 4),
        ('host.to(x.device), host.to(x.device), host.to(x), x.detach().clone().copy_(host)', 4),
        ('host.to(x.device, non_blocking=True).tolist()', 1),
        ('torch.ops.torchvision.nms(x.expand(4, 4), x, 0.5)', 1),
        ('host.tolist(), host[host > 0], x[x.argsort()], x.where(x > 0, 0).to(x.device), x[1:] * 2', 0),
    ],
)
def test_the_counter_knows_what_would_wait_on_a_gpu(code, count):
    model = torch.nn.ParameterList([torch.arange(4.0)])
    host = torch.arange(4)
    with counting_waits(model) as waits:
        exec(code, dict(torch=torch, x=model[0] * 1, host=host))
    assert waits.total() == count
