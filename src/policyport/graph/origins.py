"""Which of the user's layers and lines a node came from. A file keeps only the layer."""

import ast
import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from policyport.files.paths import without_folders

# Tracers record source lines and paths, which have no place in a shipped file. Messages name the layer.
_KEPT_METADATA = ("namespace", "pkg.torch.onnx.name_scopes")
_STACK_TRACE = "pkg.torch.onnx.stack_trace"  # which moves to a node's `meta`, since that is never written
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_IN_PYTORCH = re.compile(r"-packages[/\\]torch[/\\]|^<(eval_with_key|string)")


@dataclass(frozen=True)
class Line:
    """A line of the user's code. It names a folder of this machine, so it is only for messages."""

    place: str
    code: str

    def __str__(self) -> str:
        return f"at {self.place}: {self.code}" if self.code else f"at {self.place}"


def innermost_line(stack_trace: str) -> Line | None:
    """Read the last line outside PyTorch from a stack as Python prints it."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not _IN_PYTORCH.search(frame[0])]
    if not frames:
        return None
    file, number, code = frames[-1]
    return Line(f"{file}:{number}", code)


def line_of(node: ir.Node) -> Line | None:
    return innermost_line(node.meta.get(_STACK_TRACE, ""))


def layer_of(node: ir.Node) -> str:
    """Return the name that the user knows: PyTorch's module path, else the node's own name."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        *modules, call = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        return str(modules[-1] if modules and modules[-1] else call)
    return node.metadata_props.get("namespace") or node.name or ""


def set_layer(node: ir.Node, name: str) -> None:
    node.metadata_props["namespace"] = name
    node.metadata_props.pop("pkg.torch.onnx.name_scopes", None)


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
    if stack_trace := node.metadata_props.get(_STACK_TRACE):
        node.meta[_STACK_TRACE] = stack_trace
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
