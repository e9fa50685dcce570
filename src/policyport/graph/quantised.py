"""Recognise the ops of a policy that is already quantised, or was trained for that."""

import re

QUANTISED = (
    "The policy is already quantised. Pass the float policy that it was made from, and add --precision int8 "
    "to have that quantised and checked."
)
# As ONNX, onnxruntime and PyTorch name them.
_QUANTISED_OP = re.compile(
    r"[qQ]uantize|fake_quant|_fq_helper|\bQ(Linear|Gemm|Attention|Ordered)|(MatMul|Conv)Integer|MatMulNBits"
)


def is_quantised_op(name: str) -> bool:
    return _QUANTISED_OP.search(name) is not None
