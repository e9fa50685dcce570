"""Naming a traced graph's layers as a checkpoint does, where the module that was traced has other names."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import torch

from policyport.graph.origins import set_layer

_WITH_WEIGHTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")
_ATTRIBUTE = "_policyport_saved_names"


def remember_names(module: torch.nn.Module, saved: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Note what the weights that `module` computes with are called in the user's file."""
    matrices = {name: x.detach().float().numpy() for name, x in saved if x.ndim > 1}
    setattr(
        module, _ATTRIBUTE, {_fingerprint(x): name.removesuffix(".weight") for name, x in matrices.items()}
    )


def name_layers(model: ir.Model, traced: torch.nn.Module) -> None:
    names = {key: name for x in traced.modules() for key, name in vars(x).get(_ATTRIBUTE, {}).items()}
    for node in model.graph.all_nodes() if names else ():
        weights = node.inputs[1] if node.op_type in _WITH_WEIGHTS else None
        while weights and (maker := weights.producer()) and maker.op_type == "Transpose":
            weights = maker.inputs[0]
        held = weights.const_value if weights else None
        if held and held.dtype is ir.DataType.FLOAT and (name := names.get(_fingerprint(held.numpy()))):
            set_layer(node, name)


def _fingerprint(weights: np.ndarray) -> str:
    """Tell weights apart in any order, since tracing transposes them and rearranges their gates."""
    return f"{weights.size}:{weights.view(np.uint32).sum(dtype=np.uint64)}"
