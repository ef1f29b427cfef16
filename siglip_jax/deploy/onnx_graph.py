"""Writing an ONNX graph, one operator at a time."""

from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 20  # the first with Gelu
IR_VERSION = 9
PAGE = 4096  # weights start on a page, so that a runtime can map them into memory
INLINE_BYTES = 1024

Value = str  # the name of a tensor in the graph


class Graph:
    """Weights go straight into a file of their own: a protobuf cannot hold more than 2 GB.

    `linear`, `convolution` and `lookup` are the layers that quantisation replaces.
    """

    def __init__(self, weights_file: BinaryIO, weights_name: str):
        self._file, self._file_name = weights_file, weights_name
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Inputs that are not `Value`s become constants."""
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(
        self, count: int, kind: str, *inputs: Any, **attributes: Any
    ) -> list[Value]:
        name = f"{kind}_{len(self._nodes)}"
        values = [x if isinstance(x, Value) else self._constant(x) for x in inputs]
        outputs = [f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, values, outputs, name, **attributes))
        return outputs

    def linear(self, name: str, rows: Value, kernel: np.ndarray, bias: np.ndarray) -> Value:
        return self.op("Gemm", rows, kernel, bias)

    def convolution(self, x: Value, kernel: np.ndarray, bias: np.ndarray, stride: int) -> Value:
        """Of `x` [n, channels, height, width] with `kernel` [out, in, side, side]."""
        return self._convolve(x, kernel, bias, kernel.shape[-1], stride)

    def lookup(self, table: np.ndarray, indices: Value) -> Value:
        return self.op("Gather", table, indices)

    def output(self, name: str, value: Value, shape: list[int | str] | None = None) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name], name))
        self.outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def serialise(self, input_name: str, row: np.ndarray) -> bytes:
        """The model, whose one input is any number of rows like `row`."""
        kind = helper.np_dtype_to_tensor_dtype(row.dtype)
        inputs = [helper.make_tensor_value_info(input_name, kind, ["batch", *row.shape])]
        graph = helper.make_graph(self._nodes, input_name, inputs, self.outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="siglip_jax"
        ).SerializeToString()

    def _convolve(self, x: Value, kernel: Any, bias: np.ndarray, side: int, stride: int) -> Value:
        return self.op("Conv", x, kernel, bias, strides=[stride] * 2, pads=[side // 2] * 4)

    def _constant(self, value: Any) -> Value:
        array, name = np.asarray(value), f"constant_{len(self._constants)}"
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        if array.nbytes <= INLINE_BYTES:
            tensor = numpy_helper.from_array(array, name)
        else:
            offset = self._file.seek(-self._file.tell() % PAGE, 1)
            self._file.write(np.ascontiguousarray(array).data)
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": self._file_name, "offset": offset, "length": array.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
        self._constants.append(tensor)
        return name
