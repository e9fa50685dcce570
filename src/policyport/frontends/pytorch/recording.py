"""Record the ops that the TorchScript interpreter runs, since PyTorch's exporter takes no TorchScript."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from policyport.contract.errors import InputError
from policyport.frontends.pytorch.quantised import refuse_quantised_script

_DATA_DEPENDENT = (
    "The module has data-dependent control flow: it branches on a tensor's value, or makes a Python number "
    "or a shape of it. A graph would freeze that value. Write it with torch.where, or multiply by a mask."
)
# torch.jit.trace writes an internal op, whose further arguments only choose a backend.
_PUBLIC_OPS = {
    torch.ops.aten._convolution.default: lambda *args: torch.ops.aten.convolution.default(*args[:9])
}


class Recording(torch.nn.Module):
    """A recording runs `function` as plain ops, on nested tensors of the shapes of `examples`."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        super().__init__()
        leaves, structure = pytree.tree_flatten(examples)

        def flat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            nested = function(*pytree.tree_unflatten(tensors, structure))
            results, self.structure = pytree.tree_flatten(nested)
            return results

        try:
            # mkldnn, and attention where no gradient is wanted, use fused kernels that ONNX lacks.
            with torch.backends.mkldnn.flags(enabled=False), torch.enable_grad():
                self.ops = make_fx(flat, _PUBLIC_OPS, _error_on_data_dependent_ops=False)(leaves)
        except Exception as error:
            raise InputError(
                f"The module cannot be traced ({cause(error)}). Pass the nn.Module that it was made from."
            ) from error
        _drop_constant_reads(self.ops)

    def forward(self, *inputs: Any) -> Any:
        return pytree.tree_unflatten(self.ops(pytree.tree_leaves(inputs)), self.structure)


def refuse_lists(module: torch.jit.ScriptModule) -> None:
    """Refuse tolist(), which the interpreter does by itself, so that no recording would show it."""
    if module.inlined_graph.findAllNodes("prim::tolist"):
        raise InputError(_DATA_DEPENDENT)


def _drop_constant_reads(ops: torch.fx.GraphModule) -> None:
    """Drop each read of a number from a constant. Any other read would be frozen, and is refused."""
    varying: set[torch.fx.Node] = set()
    for node in list(ops.graph.nodes):
        reads_number = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
        if node.op == "placeholder" or any(varying.intersection(_bases(x)) for x in node.all_input_nodes):
            if reads_number or _shape_varies(node, varying):
                raise InputError(_DATA_DEPENDENT)
            varying.update([node, *(_bases(node.args[0]) if writes_in_place(node) else ())])
        elif reads_number and not node.users:
            ops.graph.erase_node(node)
    ops.recompile()


def _shape_varies(node: torch.fx.Node, varying: set[torch.fx.Node]) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(x in varying and x.meta["val"].dtype is torch.bool for x in node.args[1])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def writes_in_place(node: torch.fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _bases(node: Any) -> list[torch.fx.Node]:
    """List `node` and the tensors that it is a view of."""
    if not isinstance(node, torch.fx.Node):
        return []
    return [node, *_bases(node.args[0])] if getattr(node.target, "is_view", False) else [node]


def cause(error: BaseException) -> str:
    """Return the reason for an error, without the traceback that the interpreter puts before it."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


class _RecordedScript(torch.nn.Module):
    """This stands in for a TorchScript part. Eager calls record it, and a trace finds the recording."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        self._script = [script]  # in a list, where the exporter does not find it
        self.recordings = torch.nn.ModuleDict()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            found = getattr(vars(self)["_script"][0], name) if not name.startswith("_") else None
            if found is None:
                raise
        return partial(self._call, name) if isinstance(found, torch.ScriptMethod) else found

    def forward(self, *inputs: Any) -> Any:
        return self._call("forward", *inputs)

    def _call(self, method: str, *inputs: Any) -> Any:
        key = f"{method} {[tuple(x.shape) for x in pytree.tree_leaves(inputs)]}"
        if key not in self.recordings:
            (script,) = self._script
            refuse_lists(script)
            refuse_quantised_script(script)
            with torch.jit.optimized_execution(False):
                self.recordings[key] = Recording(getattr(script, method), *inputs)
        return self.recordings[key](*inputs)


def record_scripts(module: torch.nn.Module, prefix: str = "") -> bool:
    """Replace the TorchScript parts of `module`, which then takes one row. Return whether it had any."""
    found = False
    for name, part in module.named_children():
        if isinstance(part, torch.jit.ScriptModule):
            _refuse_memory(part, prefix + name)
            module._modules[name], found = _RecordedScript(part), True
        else:
            found |= record_scripts(part, f"{prefix}{name}.")
    return found


def _refuse_memory(script: torch.jit.ScriptModule, name: str) -> None:
    """Refuse a script that still has attributes once freezing has made constants of the unwritten ones."""
    graph = torch.jit.freeze(script.eval(), optimize_numerics=False).graph
    if graph.findAllNodes("prim::SetAttr") or graph.findAllNodes("prim::GetAttr"):
        raise InputError(
            f"The TorchScript part {name} keeps memory in its attributes, which an export would freeze. "
            "Script the whole module with torch.jit.script and pass that: its memory then becomes state."
        )
