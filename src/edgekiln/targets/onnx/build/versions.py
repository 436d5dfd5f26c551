"""Finds the oldest onnxruntime that loads a file. tests/real/test_oldest_runtimes.py holds these tables to that."""

import onnx_ir as ir

_OLDEST_TRIED = 15  # Each number is the minor version of onnxruntime 1.
_BY_OPSET = {19: 16, 20: 17, 21: 18, 22: 21, 23: 23}
_BY_IR_VERSION = {10: 18, 11: 23}
_BY_OPERATOR = {"MatMulNBits": 22, "GroupQueryAttention": 22}


def oldest_runtime(model: ir.Model) -> str:
    needed = [_OLDEST_TRIED, _BY_OPSET.get(model.opset_imports[""], 0), _BY_IR_VERSION.get(model.ir_version, 0)]
    needed += [_BY_OPERATOR.get(node.op_type, 0) for node in model.graph.all_nodes()]
    return f"onnxruntime 1.{max(needed)}"
