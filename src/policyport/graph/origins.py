"""Which of the user's layers a node came from."""

import ast
from contextlib import suppress

import onnx_ir as ir


def layer_of(node: ir.Node) -> str:
    """The name that the user knows: PyTorch's module path, else the node's own name."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        *modules, call = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        return str(modules[-1] if modules and modules[-1] else call)
    return node.metadata_props.get("namespace") or node.name or ""
