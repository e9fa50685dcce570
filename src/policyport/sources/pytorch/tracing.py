"""Running a PyTorch function on graph tensors, by tracing it with torch.export."""

from __future__ import annotations

import re
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch.utils import _pytree as pytree

from policyport.graph.builder import OPSET, Tensor, op
from policyport.graph.reshapes import settle_shapes
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch.sampling import Sampler
from policyport.sources.pytorch.stand_ins import traceable_pytorch
from policyport.spec.errors import InputError, PolicyportError, first_line

_ROWS = 5  # not 1, which the exporter takes for a constant, and unlikely to be a layer's width
_FILL = {"f": 0.5, "b": 1}
_DATA_DEPENDENT = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
)


def traced(
    pipeline: Pipeline,
    model: torch.nn.Module,
    function: Callable[..., Any],
    *inputs: Any,
    one_row: bool = False,
) -> Any:
    """`function(*inputs)` as part of the graph.

    `inputs` are nested graph tensors, and so is the result; `function` has torch tensors in their place.
    It may use the weights of `model`. With --sample, its draws from torch.distributions become noise inputs.
    `one_row` says that it is right for only one row, even if it runs on more.
    """
    tensors, structure = pytree.tree_flatten(inputs)
    sampler = Sampler(pipeline.options.sample)
    wrapper = _Flat(model, function, structure, sampler)
    with traceable_pytorch(), sampler.installed(), torch.no_grad():
        rows, results = _rehearse(wrapper, tensors, one_row)
        tensors += sampler.declare(pipeline)
        graph, rows = _export(wrapper, tensors, rows)
    if rows == 1:
        pipeline.fixed_batch = 1
    # A bare squeeze() drops the batch axis from a batch of one.
    loses_batch = rows == 1 or any(_squeezes_all(node) for node in graph.graph)
    outputs = []
    for output, result in zip(pipeline.builder.call(graph, tensors), results, strict=True):
        shape, dtype = result.shape[1:], result.numpy().dtype
        if loses_batch:
            output = op("Reshape", output, [-1, *shape])
        outputs.append(output.typed(shape, dtype))
    return pytree.tree_unflatten(outputs, wrapper.result_structure)


class _Flat(torch.nn.Module):
    """The function as the exporter likes it: tensors in and tensors out, by position."""

    def __init__(
        self, model: torch.nn.Module, function: Callable[..., Any], structure: Any, sampler: Sampler
    ) -> None:
        super().__init__()
        self.policy = model
        # In a closure, because the exporter copies and restores a module's attributes.
        self._call = lambda tensors: self._run(function, structure, sampler, tensors)

    def _run(self, function: Callable[..., Any], structure: Any, sampler: Sampler, tensors: Any) -> Any:
        sampler.begin(tensors[structure.num_leaves :])
        copies = [
            tensor.clone() for tensor in tensors[: structure.num_leaves]
        ]  # the function may write to them
        return pytree.tree_flatten(function(*pytree.tree_unflatten(copies, structure)))

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(tensors)[0])

    def rehearse(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results, self.result_structure = self._call(tensors)
        rows = len(tensors[0])
        if rows == 1:
            results = [result if result.shape[:1] == (1,) else result.unsqueeze(0) for result in results]
        if any(result.shape[:1] != (rows,) for result in results):
            raise ValueError(f"{rows} observations gave outputs of shape {[tuple(r.shape) for r in results]}")
        return results


def _examples(tensors: Sequence[Tensor], rows: int) -> list[torch.Tensor]:
    return [torch.from_numpy(np.full((rows, *x.shape), _FILL.get(x.dtype.kind, 0), x.dtype)) for x in tensors]


def _rehearse(wrapper: _Flat, tensors: Sequence[Tensor], one_row: bool) -> tuple[int, list[torch.Tensor]]:
    """Run eagerly, with several rows or else with one, which is all that some networks take."""
    try:
        if not one_row:
            return _ROWS, wrapper.rehearse(_examples(tensors, _ROWS))
    except PolicyportError:
        raise
    except Exception:
        pass
    try:
        return 1, wrapper.rehearse(_examples(tensors, 1))
    except PolicyportError:
        raise
    except Exception as error:
        given = ", ".join(f"{x.dtype}{[1, *x.shape]}" for x in tensors)
        raise InputError(
            f"The policy fails on inputs of {given} ({first_line(error)}){_users_line(error)}\n"
            "Check that --env, --obs-shape or example= describes one observation, without a batch axis."
        ) from error


def _export(wrapper: _Flat, tensors: Sequence[Tensor], rows: int) -> tuple[ir.Model, int]:
    """The graph for any number of rows or else for one, and how many it was traced with."""
    if rows > 1:
        with suppress(InputError):  # some ops trace only at fixed sizes; any other fault comes again below
            model = to_graph(wrapper, _examples(tensors, rows), [{0: torch.export.Dim.AUTO}] * len(tensors))
            # A length that the code fixed, by len() or by looping over rows, is a number or a number's text.
            if not any(value.shape and str(value.shape[0]).isdigit() for value in model.graph.inputs):
                return model, rows
    return to_graph(wrapper, _examples(tensors, 1), [{0: None}] * len(tensors)), 1


def to_graph(module: torch.nn.Module, examples: list[torch.Tensor], sizes: list[Any]) -> ir.Model:
    """The graph of `module(examples)`. `sizes` names the dynamic axes of each, as torch.export takes them."""
    try:
        with redirect_stderr(StringIO()), _size_one_is_not_special():  # a failure prints the partial graph
            program = torch.export.export(module, (examples,), dynamic_shapes=(sizes,), strict=False)
            model = torch.onnx.export(
                program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False
            ).model
    except PolicyportError:
        raise
    except Exception as error:
        raise _untraceable(error) from error
    InlinePass()(model)
    settle_shapes(model.graph)
    return model


def _squeezes_all(node: ir.Node) -> bool:
    producer = node.inputs[0].producer() if node.op_type == "Squeeze" and node.inputs[0] else None
    return (
        node.op_type == "Squeeze" and len(node.inputs) == 1 and not (producer and producer.op_type == "Shape")
    )


def _size_one_is_not_special() -> Any:
    config = torch.fx.experimental._config
    return (
        config.patch(backed_size_oblivious=True) if hasattr(config, "backed_size_oblivious") else ExitStack()
    )


def _untraceable(error: BaseException) -> InputError:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    where = next(filter(None, map(_users_line, causes)), "")
    if any(type(cause).__name__ in _DATA_DEPENDENT for cause in causes):
        return InputError(
            f"The policy has data-dependent control flow: it branches or loops on a tensor's value{where}\n"
            "A graph would freeze one branch. Write it with torch.where, or with masks."
        )
    if lacking := re.search(r"No ONNX function found for .*?op='([\w.]+)'", str(causes[-1])):
        return InputError(
            f"The policy uses {lacking[1]}, which PyTorch's ONNX exporter lacks. Write it in another way."
        )
    return InputError(
        f"The policy cannot be traced ({first_line(causes[-1])}){where}\n"
        "Acting must use only PyTorch operations on its inputs: no numpy, .item() or .tolist()."
    )


def _users_line(error: BaseException) -> str:
    """The innermost line of the traceback that is the user's own, or else that of an RL framework."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))]
    own = own or [frame for frame in frames if frame.filename.startswith(libraries[1])]
    return f", at {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}" if own else ""
