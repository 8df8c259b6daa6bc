"""Other makers' graphs, as tiny ones whose boxes can be worked out on paper."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import python, read, write

from mmclad.deploy.run import open_model
from mmclad.errors import InputError

onnx = pytest.importorskip('onnx')
pytest.importorskip('onnxruntime')

YOLO = dict(task='detect', head='Detect', stride=32, imgsz=[64, 64], names={0: 'car', 1: 'person'})
SQUARE = (1, 3, 64, 64)
BLACK = np.zeros((64, 64, 3), np.uint8)
WIDE = np.zeros((64, 128, 3), np.uint8)


class Graph:
    """Builds a graph with ``onnx.helper``. A node's input is a tensor's name, or else a constant."""

    def __init__(self, shape=SQUARE, name='images', dtype='float32'):
        self.nodes, self.inputs = [], []
        self.image = self.op('Cast', self.input(name, shape, dtype), to=onnx.TensorProto.FLOAT)

    def input(self, name, shape, dtype):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(onnx.helper.make_tensor_value_info(name, element, shape))
        return name

    def op(self, kind, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f't{len(self.nodes)}'
        self.nodes.append(onnx.helper.make_node(kind, names, [name], **attributes))
        return name

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        return self.op('Constant', value=onnx.numpy_helper.from_array(value))

    def pixel(self, channel, x, y):
        """Its value in each image, as batch by 1 by 1."""
        return self.op(
            'Squeeze', self.op('Slice', self.image, [channel, y, x], [channel + 1, y + 1, x + 1], [1, 2, 3]), [1]
        )

    def red_box(self):
        """One finished row: the corners of what is red, the mean of the first plane as the score, and the label 0."""
        red, _, blue = (self.op('Slice', self.image, [at], [at + 1], [1]) for at in range(3))
        is_red = self.op('Cast', self.op('Greater', self.op('Sub', red, blue), 0.5), to=onnx.TensorProto.FLOAT)
        starts, ends = [], []
        for other_axis in (2, 3):
            line = self.op('ReduceMax', is_red, axes=[other_axis], keepdims=0)
            starts.append(self.op('Cast', self.op('ArgMax', line, axis=2), to=onnx.TensorProto.FLOAT))
            ends.append(self.op('Add', starts[-1], self.op('ReduceSum', line, [2])))
        score = self.op('ReduceMean', red, axes=[2, 3], keepdims=1)
        score = self.op('Squeeze', score, [1])
        return self.op('Concat', *starts, *ends, score, self.op('Mul', score, 0.0), axis=2)

    def save(self, path, metadata=(), **outputs):
        for name, value in outputs.items():
            source = value if isinstance(value, str) else self.constant(value)
            self.nodes.append(onnx.helper.make_node('Identity', [source], [name]))
        declared = list(map(onnx.helper.make_empty_tensor_value_info, outputs))
        graph = onnx.helper.make_graph(self.nodes, 'tiny', self.inputs, declared)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid('', 17)], ir_version=8)
        onnx.helper.set_model_props(
            model, {key: str(value) for key, value in dict(metadata).items() if value is not None}
        )
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def yolo(output, **metadata):
    return Graph().save('yolo.onnx', YOLO | metadata, output0=np.array([output], float))


def red_finder(path='red.onnx', shape=SQUARE, dtype='float32', **metadata):
    graph = Graph(shape, dtype=dtype)
    return graph.save(path, YOLO | metadata, output0=graph.red_box())


def with_red(width, height, left, top, right, bottom):
    image = np.zeros((height, width, 3), np.uint8)
    image[top:bottom, left:right, 0] = 255
    return image


def assert_rows(found, rows, tolerance=1e-5):
    got = np.column_stack([found.xyxy, found.scores, found.labels])
    np.testing.assert_allclose(got, np.reshape(rows, (-1, 6)), atol=tolerance)


def rows_are(path, image, rows):
    assert_rows(open_model(path)([image])[0], rows)


@pytest.mark.parametrize(
    ('shape', 'size', 'box', 'red', 'grey', 'canvas'),
    [
        (SQUARE, (128, 64), (20, 8, 60, 40), 20 * 16, 64 * 32, 64 * 64),
        (SQUARE, (16, 32), (4, 8, 10, 20), 12 * 24, 32 * 64, 64 * 64),
        (SQUARE, (64, 33), (5, 0, 15, 33), 10 * 33, 64 * 31, 64 * 64),
        ((1, 3, 32, 96), (32, 32), (1, 2, 11, 22), 10 * 20, 64 * 32, 96 * 32),
        (('batch', 3, 'height', 'width'), (128, 40), (20, 8, 60, 40), 20 * 16, 64 * 12, 64 * 32),
    ],
    ids=['wide', 'small and tall', 'odd margin', 'oblong graph', 'dynamic'],
)
def test_the_letterbox_is_grey_and_is_undone(shape, size, box, red, grey, canvas):
    mean = (red + grey * 114 / 255) / canvas
    rows_are(red_finder(shape=shape), with_red(*size, *box), [*box, mean, 0])


def test_the_letterbox_rounds_as_ultralytics_does():
    # 65 rows at half size are 32, since halves round to even. So 16 lie above, and each stands for 65 / 32.
    rows_are(yolo([[8, 16, 16, 32, 0.5, 1]]), np.zeros((65, 128, 3), np.uint8), [16, 0, 32, 32.5, 0.5, 1])
    # Of a margin of 31 rows, 15 lie above.
    rows_are(yolo([[8, 16, 16, 32, 0.5, 1]]), np.zeros((33, 64, 3), np.uint8), [8, 1, 16, 17, 0.5, 1])


def test_a_fixed_batch_of_half_precision_takes_any_number_of_images():
    model = open_model(red_finder(shape=(3, 3, 64, 64), dtype='float16'))
    found = model([with_red(64, 64, left, 0, left + 8, 64) for left in range(4)])
    assert len(found) == 4
    for left, boxes in enumerate(found):
        assert_rows(boxes, [left, 0, left + 8, 64, 1 / 8, 0])
    assert model([]) == []


def test_anchors_go_through_nms_in_their_best_class():
    anchors = [
        [20, 20, 20, 20, 0.9, 0.3],
        [23, 20, 20, 20, 0.8, 0],  # IoU 17 / 23 with the first
        [24, 20, 20, 20, 0.7, 0],  # IoU 16 / 24 with the first
        [20, 20, 20, 20, 0, 0.6],
        [60, 2, 20, 20, 0.002, 0],
        [50, 50, 10, 10, 0.0009, 0],
        [50, 50, 10, 10, 0, 0],
    ]
    kept = [[10, 10, 30, 30, 0.9, 0], [14, 10, 34, 30, 0.7, 0], [10, 10, 30, 30, 0.6, 1], [50, 0, 64, 12, 0.002, 0]]
    rows_are(yolo(np.transpose(anchors)), BLACK, kept)
    rows_are(yolo(np.zeros((6, 21))), BLACK, [])


def test_only_the_best_300_anchors_stay():
    anchors = [[1 + at % 20 * 3, 1 + at // 20 * 3, 2, 2, (at + 1) / 400, 0] for at in range(400)]
    (found,) = open_model(yolo(np.transpose(anchors)))([BLACK])
    np.testing.assert_allclose(found.scores, np.arange(400, 100, -1) / 400, atol=1e-6)


def test_finished_rows_lose_only_their_padding(caplog):
    rows = [[10, 10, 30, 30, 0.9, 1], [10, 10, 30, 30, 0.8, 1], [0, 0, 0, 0, 0, 0]]
    rows_are(yolo(rows, end2end=True), BLACK, rows[:2])
    rows_are(yolo(rows, head=None), BLACK, rows[:2])
    assert not caplog.records
    rows_are(yolo(rows, args=dict(nms=True)), BLACK, rows[:2])
    assert 'conf=0.001' in caplog.text
    rows_are(yolo(np.zeros((3, 6)), head=None, args=dict(nms=True)), BLACK, [])


def test_a_box_that_is_inside_out_has_no_area():
    rows_are(yolo([[30, 10, 20, 40, 0.5, 0]]), BLACK, [25, 10, 25, 40, 0.5, 0])


def test_the_detr_of_ultralytics_is_stretched_and_gives_fractions():
    graph = Graph()
    row = graph.op('Concat', [[[0.5, 0.25, 0.5, 0.25]]], graph.pixel(0, 0, 0), [[[1.0]]], axis=2)
    path = graph.save('detr.onnx', YOLO | dict(head='RTDETRDecoder'), output0=row)
    rows_are(path, np.full_like(WIDE, (51, 0, 0)), [32, 8, 96, 24, 0.2, 1])


@pytest.mark.parametrize(
    ('output', 'metadata', 'cause'),
    [
        *(
            (np.ones((6, 21)), dict(task=task), f"its task is '{task}'")
            for task in ('segment', 'pose', 'obb', 'classify')
        ),
        (np.full((300, 6), 0.5), dict(head=None), 'not in pixels. If it is an RT-DETR'),
        (np.full((300, 7), 0.5), dict(head=None, names=['a', 'b', 'c']), 'neither 7 numbers'),
        (np.full((300, 7), 0.5), dict(head='RTDETRDecoder'), 'newer Ultralytics'),
        (np.full((300, 6), 0.5), dict(head='RTDETRDecoder'), 'labels are not whole'),
        (np.ones((7, 21)), {}, 'neither 6 numbers'),
        (np.full((6, 21), 3), {}, 'scores are not from 0 to 1'),
        (np.full((6, 21), np.nan), {}, 'not finite'),
        ([[0, 0, 9, 9, 0.5, 2]], {}, 'gave the label 2, and its metadata has 2 names'),
        (np.ones((6, 21)), dict(task=None), 'nor of Ultralytics with its metadata'),
        (np.ones((6, 21)), dict(names={0: 'car', 2: 'bus'}), 'each label from 0 up'),
        (np.ones((6, 21)), dict(names=['car', 'Car']), 'distinct names'),
        (np.ones((6, 21)), dict(names="open('made', 'w')"), 'not a plain value'),
        (np.ones((6, 21)), dict(imgsz=64), 'The metadata of yolo.onnx'),
    ],
)
def test_what_only_looks_like_a_yolo_is_refused(output, metadata, cause):
    with pytest.raises(InputError, match=cause):
        open_model(yolo(output, **metadata))([BLACK])
    assert not Path('made').exists()


def rf_detr(metadata=(), **further):
    """Three queries and labels. The first query's logit for label 2 is the first red value that the graph gets."""
    graph = Graph(name='input')
    boxes = [[[0.5, 0.5, 0.5, 0.5], [0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0.1, 0.1]]]
    logits = graph.op('Mul', graph.pixel(0, 0, 0), [[[0.0, 0, 1], [0, 0, 0], [0, 0, 0]]])
    logits = graph.op('Add', logits, [[[-9, 0.0, 0], [1, -9, -9], [-9, -1, -9]]])
    return graph.save('rf.onnx', metadata, dets=boxes, labels=logits, **further)


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def test_rf_detr_is_normalised_and_keeps_the_best_pairs_of_query_and_label():
    red = np.full_like(WIDE, (255, 0, 0))
    surest = [32, 16, 96, 48, sigmoid((1 - 0.485) / 0.229), 1]
    Path('rf.names').write_text('-\ncar\nperson\n')
    assert open_model(rf_detr()).classes == ['car', 'person']
    rows_are(rf_detr(), red, [surest, [32, 16, 96, 48, 0.5, 0]])
    Path('rf.names').write_text('car\nperson\n-\n')
    rows_are(rf_detr(), red, [[16, 8, 48, 24, sigmoid(1), 0], [32, 16, 96, 48, 0.5, 1]])


def test_rf_detr_is_read_as_its_metadata_says():
    stated = dict(class_id_to_name={1: 'bus', 2: 'tram'}, means=[0, 0, 0], stds=[0.5, 1, 1], num_select=1)
    path = rf_detr(dict(rfdetr_inference=json.dumps(stated)))
    assert open_model(path).classes == ['bus', 'tram']
    rows_are(path, np.full_like(WIDE, 255), [32, 16, 96, 48, sigmoid(2), 1])
    with pytest.raises(InputError, match='not known'):
        open_model(rf_detr(dict(rfdetr_inference='{"schema_version": 2}')))


def test_the_spare_label_of_rf_detr_is_not_guessed():
    with pytest.raises(InputError, match=r'no class names. Write rf.names with a line for each label.*It has 3 labels'):
        open_model(rf_detr())
    Path('classes.txt').write_text('car\nperson\n')
    with pytest.raises(InputError, match=r'has 3 labels, and its list has 2 names.*spare label'):
        open_model(rf_detr())


def test_what_only_looks_like_rf_detr_is_refused():
    with pytest.raises(InputError, match="also gives 'masks'"):
        open_model(rf_detr(masks=np.zeros((1, 3, 8, 8))))
    as_in_mmdeploy = Graph(name='input').save('other.onnx', dets=np.ones((1, 9, 5)), labels=np.ones((1, 9), int))
    with pytest.raises(InputError, match='not a box and logits'):
        open_model(as_in_mmdeploy)


def d_fine(metadata=(), shape=('N', 3, 64, 64), weight='unused'):
    """One box of the label 2, whose score is the first red value that the graph gets."""
    graph = Graph(shape)
    graph.nodes.append(onnx.helper.make_node('Identity', [graph.constant(0.0)], [weight]))
    sizes = graph.op('Cast', graph.input('orig_target_sizes', ('N', 2), 'int64'), to=onnx.TensorProto.FLOAT)
    boxes = graph.op('Mul', [[[0.25, 0.5, 0.75, 1.5]]], graph.op('Tile', sizes, [1, 2]))
    scores = graph.op('Squeeze', graph.pixel(0, 0, 0), [1])
    return graph.save('fine.onnx', metadata, labels=[[2]], boxes=boxes, scores=scores)


def test_d_fine_is_stretched_and_told_the_width_first():
    image = np.full_like(WIDE, (51, 0, 0))
    rows_are(d_fine(dict(names=['bus', 'car', 'person'])), image, [32, 32, 96, 64, 0.2, 2])
    Path('classes.txt').write_text('-\ncar\nperson\n')
    rows_are(d_fine(), image, [32, 32, 96, 64, 0.2, 1])


def test_d_fine_needs_its_names_and_its_size():
    with pytest.raises(InputError, match=r'no class names. Write fine.names'):
        open_model(d_fine())
    Path('fine.names').write_text('car\nperson\n')
    with pytest.raises(InputError, match='gave the label 2, and its list has 2 names'):
        open_model(d_fine())([WIDE + 51])
    with pytest.raises(InputError, match='images of any size'):
        open_model(d_fine(shape=('N', 3, 'H', 'W')))
    with pytest.raises(InputError, match='DEIMv2'):
        open_model(d_fine(weight='model.backbone.dinov3.cls_token'))


def test_a_json_file_or_outside_weights_do_not_hinder_a_graph():
    path = yolo([[10, 10, 30, 30, 0.5, 1]])
    onnx.save(onnx.load(path), 'model.onnx', save_as_external_data=True, size_threshold=0, convert_attribute=True)
    write(Path('model.json'), dict(of='another tool'))
    rows_are(Path.cwd(), BLACK, [10, 10, 30, 30, 0.5, 1])


def test_our_own_graph_still_needs_its_description():
    graph = Graph((1, 64, 64, 3), 'image', 'uint8')
    with pytest.raises(InputError, match=r'needs the model\.json'):
        open_model(graph.save('own.onnx', boxes=np.ones((1, 4)), scores=[1.0], labels=[0]))


@pytest.fixture
def red_cars():
    """The labelled folder day-val, with one red car in each image."""
    Path('day-val').mkdir()
    images, boxes = [], []
    for at in range(1, 25):
        Image.fromarray(with_red(128, 64, 2 * at, 8, 2 * at + 40, 40)).save(f'day-val/{at}.png')
        images.append(dict(id=at, file_name=f'{at}.png', width=128, height=64))
        # The gate refuses labels that lie as near to a model's boxes as copies would.
        boxes.append(dict(id=at, image_id=at, category_id=1, bbox=[2 * at + 2, 10, 40, 32]))
    write(Path('day-val/labels.json'), dict(images=images, annotations=boxes, categories=[dict(id=1, name='car')]))


def test_every_job_takes_such_a_graph_without_torch(red_cars):
    red_finder('old.onnx')
    yolo([[0, 0, 4, 4, 0.5, 0]])
    commands = [
        'predict old.onnx day-val --out found --min-score 0.1 --no-pictures',
        'select old.onnx day-val --count 2 --out picks',
        'test old.onnx --data day-val',
        'gate old.onnx old.onnx --data day=day-val',
        'gate old.onnx yolo.onnx --data day=day-val',
    ]
    code = f"""
import os, sys
from mmclad.cli import main
os.chdir({str(Path.cwd())!r})
print([main(command.split()) for command in {commands}], 'torch' in sys.modules)
"""
    assert python(code).splitlines()[-1] == '[0, 0, 0, 0, 3] False'
    (written,) = Path('found').glob('*.json')
    assert [2, 8, 40, 32] in [box['bbox'] for box in read(written)['annotations']]


@pytest.mark.parametrize('has_channels_last', [False, True])
def test_an_unknown_graph_is_refused_with_python_that_gates_it(red_cars, refused, capsys, has_channels_last):
    shape, dtype = ((1, 32, 64, 3), 'uint8') if has_channels_last else ((1, 3, 32, 64), 'float32')
    for path, shift in (('old.onnx', 0.0), ("it's new.onnx", 30.0)):
        graph = Graph(shape, 'in\nput', dtype)
        if has_channels_last:
            graph.image = graph.op('Div', graph.op('Transpose', graph.image, perm=[0, 3, 1, 2]), 255.0)
        corners = graph.op('Add', graph.op('Slice', graph.red_box(), [0], [4], [2]), shift)
        graph.save(path, corners=corners, sureness=[[0.9]], kinds=[[0]])
    for path, passed in (('old.onnx', 'True'), ("it's new.onnx", 'False')):
        message = refused('test', path, '--data', 'day-val')
        assert f"Its inputs: 'in\\nput' {shape} {dtype}\n" in message
        assert "Its outputs: 'corners' (1, 1, 4) float32, 'sureness' (1, 1) float32, 'kinds' (1, 1) int64\n" in message
        exec(message.partition('\n\n')[2], {})
        assert capsys.readouterr().out.split()[-1] == passed
