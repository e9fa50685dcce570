"""Run PyTorch's two exporters, and explain their failures to a user."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass

from policyport.contract.errors import InputError, PolicyportError, first_line
from policyport.frontends.patches import Patch, patched
from policyport.graph.builder import BATCH, OPSET

_VALUE_READS = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
_DRAWS_OF = {
    "dirichlet": "a Beta or Dirichlet",
    "standard_gamma": "a Gamma or StudentT",
    "poisson": "a Poisson",
    "binomial": "a Binomial",
    "cauchy": "a Cauchy",
}


def to_program(module: torch.nn.Module, examples: list[torch.Tensor], sizes: list[Any]) -> Any:
    """Trace `module(examples)`. `sizes` names the dynamic axes of each, as torch.export takes them."""
    with _exporting():
        return torch.export.export(module, (examples,), dynamic_shapes=(sizes,), strict=False)


def to_graph(program: Any) -> ir.Model:
    with _exporting():
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    InlinePass()(exported.model)
    _simplify_shapes(exported.model.graph)
    return exported.model


@contextmanager
def _exporting() -> Iterator[None]:
    patches = [Patch(sys, "stderr", StringIO())]  # a failure prints the partial graph
    config = torch.fx.experimental._config
    if hasattr(config, "backed_size_oblivious"):  # so that a length of one is nothing special
        patches.append(Patch(config, "backed_size_oblivious", True))
    try:
        with patched(*patches):
            yield
    except PolicyportError:
        raise
    except Exception as error:
        raise _untraceable(error) from error


def _untraceable(error: BaseException) -> InputError:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    where = next(filter(None, map(users_line, causes)), "")
    if any(type(cause).__name__ in _VALUE_READS for cause in causes):
        return InputError(
            f"The policy has data-dependent control flow: it branches or loops on a tensor's value{where}\n"
            "A graph would freeze one branch. Write it with torch.where, or with masks."
        )
    if lacking := re.search(r"No ONNX function found for .*?op='([\w.]+)'", str(causes[-1])):
        if kind := next((name for word, name in _DRAWS_OF.items() if word in lacking[1]), None):
            return InputError(
                f"The policy draws from {kind} distribution, which no noise input can stand for. "
                "Return the distribution itself, whose mode is then the action, or the mean."
            )
        return InputError(
            f"The policy uses {lacking[1]}, which PyTorch's ONNX exporter lacks. Write it in another way."
        )
    return InputError(
        f"The policy cannot be traced ({first_line(causes[-1])}){where}\n"
        "Acting must use only PyTorch operations on its inputs: no numpy, .item() or .tolist()."
    )


def users_line(error: BaseException) -> str:
    """Quote the innermost line of the traceback that is the user's own, or else an RL framework's."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)]
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))]
    own = own or [frame for frame in frames if frame.filename.startswith(libraries[1])]
    return f", at {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}" if own else ""


def _simplify_shapes(graph: ir.Graph) -> None:
    """Call the batch by our name, and give each Reshape a constant shape where only one length is free."""
    batch = {value.shape[0] for value in graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    for node in graph:
        for value in node.outputs:
            if value.shape is not None:
                sizes = [n if isinstance(n, int) else BATCH if n in batch else None for n in value.shape]
                value.shape = ir.Shape(sizes)
        if node.op_type == "Reshape" and (shape := node.outputs[0].shape) is not None:
            lengths = [n if isinstance(n, int) else -1 for n in shape]
            if lengths.count(-1) == 1 and 0 not in lengths:
                constant = ir.node("Constant", [], {"value": ir.tensor(np.array(lengths, np.int64))})
                node.prepend(constant)
                node.replace_input_with(1, constant.outputs[0])
