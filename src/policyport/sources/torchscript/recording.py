"""Recording the ops that the TorchScript interpreter runs, since PyTorch's exporter does not take its code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from policyport.sources.torchscript.calling import cause
from policyport.spec.errors import InputError

# torch.jit.trace writes an internal op, whose further arguments only choose a backend.
_PUBLIC_OPS = {
    torch.ops.aten._convolution.default: lambda *args: torch.ops.aten.convolution.default(*args[:9])
}


class Recording(torch.nn.Module):
    """`function` as plain ops, for inputs of exactly the shapes of `examples`. Both ends are nested tensors."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        super().__init__()
        leaves, structure = pytree.tree_flatten(examples)

        def flat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            results, self.structure = pytree.tree_flatten(
                function(*pytree.tree_unflatten(tensors, structure))
            )
            return results

        try:
            # mkldnn, and attention where no gradient is wanted, use fused kernels that ONNX lacks.
            with torch.backends.mkldnn.flags(enabled=False), torch.enable_grad():
                self.ops = make_fx(flat, _PUBLIC_OPS, _error_on_data_dependent_ops=False)(leaves)
        except Exception as error:
            raise InputError(
                f"The module cannot be traced ({cause(error)}). Pass the torch.nn.Module that it was made from."
            ) from error
        _drop_constant_reads(self.ops)

    def forward(self, *inputs: Any) -> Any:
        return pytree.tree_unflatten(self.ops(pytree.tree_leaves(inputs)), self.structure)


def _drop_constant_reads(ops: torch.fx.GraphModule) -> None:
    """A number that was read from a tensor is frozen in the recording, which is sound only for a constant."""
    varying: set[torch.fx.Node] = set()
    for node in list(ops.graph.nodes):
        if node.op == "placeholder" or varying.intersection(node.all_input_nodes):
            varying.add(node)
            if _writes_in_place(node):
                varying.update(_bases(node.args[0]))
        if torch.Tag.data_dependent_output not in getattr(node.target, "tags", ()):
            continue
        if node in varying:
            raise InputError(
                "The module has data-dependent control flow: it branches on a tensor's value, or takes it as a "
                "Python number. A graph would freeze that value. Write it with torch.where, or with masks."
            )
        if not node.users:
            ops.graph.erase_node(node)
    ops.recompile()


def _writes_in_place(node: torch.fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _bases(node: Any) -> list[torch.fx.Node]:
    """`node`, and the tensors that it is a view of."""
    if not isinstance(node, torch.fx.Node):
        return []
    return [node, *_bases(node.args[0])] if getattr(node.target, "is_view", False) else [node]
