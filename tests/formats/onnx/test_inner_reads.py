"""A dequantized tensor that a body reads after a change of shape."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from d2trace.formats.onnx.inner_reads import shield_inner_reads

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
model (uint8[2, 3] x, bool flip) => (float[3, 2] y) <float scale = {0.5}, uint8 zero = {1}> {
    real = DequantizeLinear(x, scale, zero)
    turned = Transpose(real)
    y = If(flip) <
        then_branch = flipped () => (float[3, 2] a) { a = Neg(turned) },
        else_branch = kept () => (float[3, 2] b) { b = Abs(turned) }
    >
}
"""


def test_the_runtime_opens_the_file_and_gives_the_same_values():
    model = ir.from_proto(onnx.parser.parse_model(MODEL))
    shield_inner_reads(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    x = np.arange(2, 8, dtype=np.uint8).reshape(2, 3)
    (y,) = session.run(None, {"x": x, "flip": np.array(True)})
    np.testing.assert_array_equal(y, -(x.T - 1.0) / 2)
