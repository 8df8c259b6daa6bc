"""The rules that TensorRT 10's ONNX parser states in onnx-tensorrt's docs/operators.md."""

import onnx
from onnx import TensorProto, numpy_helper

# Those of its supported operators that our graphs use. Look a new one up before adding it.
SUPPORTED = """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv
    ConvTranspose Cos CumSum DequantizeLinear Div Einsum Equal Erf Exp Expand Flatten Floor Gather GatherElements Gemm
    GlobalAveragePool Greater GreaterOrEqual GridSample Identity InstanceNormalization IsNaN LayerNormalization Less
    LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow QuantizeLinear Range
    Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RoiAlign ScatterND Shape Sigmoid
    Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where
"""


def assert_portable(model):
    """Also that nothing is in float64, for which older onnxruntimes lack operators."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == 'Constant'}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    types |= {name: tensor.data_type for name, tensor in constants.items()}
    assert {node.domain for node in graph.node} == {''}
    unknown = {node.op_type for node in graph.node} - set(SUPPORTED.split())
    assert not unknown, unknown
    assert not [name for name, kind in types.items() if kind in (TensorProto.UINT8, TensorProto.DOUBLE)]
    assert {node.op_type for node in graph.node if 'image' in node.input} == {'Cast'}
    for node in graph.node:
        settings = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type in ('QuantizeLinear', 'DequantizeLinear'):
            zero_point = constants[node.input[2]]
            assert zero_point.data_type == TensorProto.INT8 and not numpy_helper.to_array(zero_point).any(), node.name
        elif node.op_type == 'TopK':
            assert settings.get('sorted', 1) == 1
            assert node.input[1] not in constants or numpy_helper.to_array(constants[node.input[1]]).max() < 3840
        elif node.op_type == 'Resize':
            assert settings.get('mode', b'nearest') in (b'nearest', b'linear')
        elif node.op_type in ('MaxPool', 'AveragePool'):
            assert len(node.output) == 1 and set(settings.get('dilations', [1])) == {1}
