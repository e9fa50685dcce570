"""Which of the user's layers a node came from, which is all that a graph keeps of its origin."""

import ast
import itertools
from collections.abc import Collection
from contextlib import suppress

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from policyport.files.paths import without_folders

# Tracers record source lines and paths, which have no place in a shipped file. Messages name the layer.
_KEPT_METADATA = ("namespace", "pkg.torch.onnx.name_scopes")


def layer_of(node: ir.Node) -> str:
    """Return the name that the user knows: PyTorch's module path, else the node's own name."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        *modules, call = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        return str(modules[-1] if modules and modules[-1] else call)
    return node.metadata_props.get("namespace") or node.name or ""


def strip_origins(model: ir.Model, kept_names: Collection[str] = ()) -> None:
    """Drop doc strings and tracers' records, and cut the folders from names, in place.

    The model's inputs and outputs keep their names, and so do the weights in `kept_names`.
    """
    model.doc_string, is_renamed = None, False
    kept = {*kept_names, *(value.name for value in (*model.graph.inputs, *model.graph.outputs))}
    for graph in model.graphs():
        _strip(graph)
        graph.name = graph.name and without_folders(graph.name)
        for node in graph:
            is_renamed |= _strip_node(node)
        for value in (*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)):
            _strip(value)
            if value.const_value is not None:
                _strip(value.const_value)
            if value.name and value.name not in kept and (name := without_folders(value.name)) != value.name:
                names = (f"{name}_{number}" for number in itertools.count())
                value.name, is_renamed = next(x for x in names if x not in graph.initializers), True
    if is_renamed:
        NameFixPass()(model)


def _strip_node(node: ir.Node) -> bool:
    """Return whether the node got another name."""
    before, layer = node.name, {key: x for key, x in node.metadata_props.items() if key in _KEPT_METADATA}
    _strip(node)
    node.metadata_props.update({key: without_folders(text) for key, text in layer.items()})
    node.name = before and without_folders(before)
    for attribute in node.attributes.values():
        attribute.doc_string = None
        if attribute.type is ir.AttributeType.TENSOR:
            _strip(attribute.value)
    return node.name != before


def _strip(part: ir.Graph | ir.Node | ir.Value | ir.TensorProtocol) -> None:
    part.metadata_props.clear()
    if isinstance(part, ir.serde.TensorProtoTensor):  # which is written as it was read
        part.raw.ClearField("doc_string")
        part.raw.ClearField("metadata_props")
    elif part.doc_string:
        part.doc_string = None
