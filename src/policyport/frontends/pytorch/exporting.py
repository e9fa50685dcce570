"""Run PyTorch's two exporters, and explain their failures to a user."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import StringIO
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass

from policyport.contract.errors import InputError, PolicyportError, first_line
from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.lines import USERS_LINES, users_line
from policyport.frontends.pytorch.quantised import refuse_quantised_ops
from policyport.graph.builder import BATCH, OPSET
from policyport.graph.origins import innermost_line

_VALUE_READS = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
_DRAWS_OF = {
    "dirichlet": "a Beta or Dirichlet",
    "standard_gamma": "a Gamma or StudentT",
    "poisson": "a Poisson",
    "binomial": "a Binomial",
    "cauchy": "a Cauchy",
}
# The random ops that --sample replaces, as the exporter meets them.
_NEED_NOISE = ("normal", "normal_functional", "uniform", "exponential", "bernoulli", "multinomial", "randint")


class LackingOp(InputError):
    """The policy was traced, but has an op that cannot be written as ONNX."""

    def __init__(self, message: str, op: str = "") -> None:
        super().__init__(message)
        self.op = op  # such as aten.cummax


class ReadsValues(InputError):
    """The policy's Python reads a tensor's value, which one plain trace cannot follow."""


def to_program(module: torch.nn.Module, examples: list[torch.Tensor], sizes: list[Any]) -> Any:
    """Trace `module(examples)`. `sizes` names the dynamic axes of each, as torch.export takes them."""
    with _exporting(_untraceable), patched(USERS_LINES):
        return torch.export.export(module, (examples,), dynamic_shapes=(sizes,), strict=False)


def to_graph(program: Any) -> ir.Model:
    with _exporting(_unconvertible), patched(*_one_registry(), *_one_listing_of_ops()):
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    InlinePass()(exported.model)
    _simplify_shapes(exported.model.graph)
    return exported.model


@functools.cache
def _one_registry() -> list[Patch]:
    """The exporter would build its table of ops again for each graph, which takes longer than a small one."""
    with suppress(ImportError, AttributeError):  # it is private to PyTorch
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        return [
            Patch(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        ]
    return []


def _one_listing_of_ops() -> list[Patch]:
    """For one graph, it would also list all composite ops dozens of times: once for each namespace."""
    with suppress(ImportError, AttributeError):
        from torch._export import utils

        return [Patch(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops))]
    return []


@contextmanager
def _exporting(explain: Callable[[list[BaseException]], InputError]) -> Iterator[None]:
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
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None:
            causes.append(cause)
        raise explain(causes) from error


def _untraceable(causes: list[BaseException]) -> InputError:
    where = next(filter(None, map(users_line, causes)), "")
    if _reads_values(causes):
        return ReadsValues(
            f"The policy makes a Python number, a list or a shape of a tensor's value{where}\n"
            "A graph would freeze that. Keep it in a tensor of a fixed shape, and choose with `if` or a mask."
        )
    return InputError(
        f"The policy cannot be traced ({first_line(causes[-1])}){where}\n"
        "Write that step with operations that torch.export can follow, on tensors that stay in PyTorch."
    )


def _reads_values(causes: list[BaseException]) -> bool:
    return any(type(cause).__name__ in _VALUE_READS for cause in causes)


def _unconvertible(causes: list[BaseException]) -> InputError:
    if _reads_values(causes):
        return _untraceable(causes)
    if (node := _failing_node(causes)) is None:
        return InputError(
            f"PyTorch traced the policy, but its ONNX exporter fails on it ({first_line(causes[-1])}). "
            "Write the step that this names in another way."
        )
    name = str(getattr(node.target, "overloadpacket", node.target))
    refuse_quantised_ops([name])
    line = innermost_line(node.meta.get("stack_trace") or "")
    where = f", {line}\n" if line else ". "
    if kind := next((kind for word, kind in _DRAWS_OF.items() if word in name), None):
        return LackingOp(
            f"The policy draws from {kind} distribution, which no noise input can stand for{where}"
            "Return the distribution itself, whose mode is then the action, or the mean."
        )
    if name.removeprefix("aten.") in _NEED_NOISE:
        return LackingOp(
            f"The policy draws random numbers while acting{where}No exported file may. Pass --sample, which "
            "turns the draws into noise inputs, or return the mean or the argmax."
        )
    is_absent = type(causes[-1]).__name__ == "DispatchError"
    fault = "lacks" if is_absent else f"fails on ({first_line(causes[-1])})"
    return LackingOp(
        f"The policy uses {name}, which PyTorch's ONNX exporter {fault}{where}Write it in another way.", name
    )


def _failing_node(causes: list[BaseException]) -> torch.fx.Node | None:
    """Find the op that the exporter was working on, which its errors name only in their text."""
    frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
    nodes = [x for frame in frames if isinstance(x := frame.f_locals.get("node"), torch.fx.Node)]
    return next((node for node in reversed(nodes) if node.op == "call_function"), None)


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
