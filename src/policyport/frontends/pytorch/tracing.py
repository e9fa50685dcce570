"""Tracing PyTorch with torch.export: a step on graph tensors, or a model of whole sequences."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass

from policyport.contract.errors import InputError, PolicyportError, first_line, raise_if_ours
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import KeyPath
from policyport.frontends import trees
from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.calling import describe_tensors
from policyport.frontends.pytorch.draws import Sampler
from policyport.frontends.pytorch.substitutes import PADDED_ATTENTION, traceable_pytorch
from policyport.frontends.step import Noise, StepInput, StepOutput, TracedStep
from policyport.graph.builder import BATCH, OPSET, name_ends, op
from policyport.graph.reshapes import settle_shapes
from policyport.graph.tidy import check_exportable, tidy

_ROWS = 5  # not 1, which the exporter takes for a constant, and unlikely to be a layer's width
_DATA_DEPENDENT = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
)


def trace_step(
    module: torch.nn.Module,
    step: Callable[[StepInput], StepOutput],
    inputs: StepInput,
    example: StepInput,
    noise: Noise | None,
    *,
    one_row_only: bool = False,
) -> TracedStep:
    """Trace `step`, which may use the weights of `module`, as `Network.trace` describes.

    `one_row_only` says that the step is right for only one row, even if it runs on more.
    """
    tensors, rows_by_path = trees.arrays(inputs), trees.arrays(example)
    row = [torch.from_numpy(rows_by_path[path].astype(x.dtype)) for path, x in tensors.items()]
    sampler = Sampler()
    flat = _FlatStep(module, step, inputs, sampler)
    with traceable_pytorch(), sampler.installed() if noise else nullcontext():
        rows, results = _rehearse(flat, row, one_row_only)
        draws = sampler.declare(noise) if noise else []
        graph, rows = _export(flat, row + [torch.full((1, *x.shape), 0.5) for x in draws], rows)

    # A bare squeeze() drops the batch axis from a batch of one.
    loses_batch = rows == 1 or any(_squeezes_all(node) for node in graph.graph)
    feeds, outputs = [*tensors.values(), *draws], {}
    for (path, result), output in zip(results.items(), feeds[0].builder.call(graph, feeds), strict=True):
        shape, dtype = result.shape[1:], result.numpy().dtype
        outputs[path] = (op("Reshape", output, [-1, *shape]) if loses_batch else output).typed(shape, dtype)
    return TracedStep(trees.filled(flat.output, outputs), one_row_only=rows == 1)


class _FlatStep(torch.nn.Module):
    """A step as the exporter likes it: tensors in and tensors out, by position. Noise comes last."""

    def __init__(
        self, module: torch.nn.Module, step: Callable[..., StepOutput], inputs: StepInput, sampler: Sampler
    ) -> None:
        super().__init__()
        self.policy, paths = module, list(trees.arrays(inputs))

        def call(tensors: list[torch.Tensor]) -> StepOutput:
            sampler.begin(tensors[len(paths) :])
            copies = (x.clone() for x in tensors)  # the step may write to them
            return step(trees.filled(inputs, dict(zip(paths, copies, strict=False))))

        self._call = call  # a closure, because the exporter copies and restores a module's attributes

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(map(_as_tensor, trees.arrays(self._call(tensors)).values()))

    def rehearse(self, tensors: list[torch.Tensor]) -> dict[KeyPath, torch.Tensor]:
        self.output = self._call(tensors)
        return {path: _as_tensor(x) for path, x in trees.arrays(self.output).items()}


def _as_tensor(array: Any) -> torch.Tensor:
    return array if torch.is_tensor(array) else torch.tensor(array)


def _repeated(row: Sequence[torch.Tensor], rows: int) -> list[torch.Tensor]:
    return [x.repeat_interleave(rows, dim=0) for x in row]


def _rehearse(
    flat: _FlatStep, row: Sequence[torch.Tensor], one_row_only: bool
) -> tuple[int, dict[KeyPath, torch.Tensor]]:
    """Run eagerly, with several rows or else with one, which is all that some networks take."""
    with suppress(Exception):  # any fault but that of the batch size comes again below
        results = {} if one_row_only else flat.rehearse(_repeated(row, _ROWS))
        if results and all(x.shape[:1] == (_ROWS,) for x in results.values()):
            return _ROWS, results
    try:
        results = flat.rehearse(list(row))
    except Exception as error:
        raise_if_ours(error)
        raise InputError(
            f"The policy fails on inputs of {describe_tensors(row)} ({first_line(error)})"
            f"{_users_line(error)}\n"
            "Check that --env, --obs-shape or example= describes one observation, without a batch axis."
        ) from error
    return 1, {path: x if x.shape[:1] == (1,) else x.unsqueeze(0) for path, x in results.items()}


def _export(flat: _FlatStep, row: Sequence[torch.Tensor], rows: int) -> tuple[ir.Model, int]:
    """Trace for any number of rows, or else for one. Returns the graph, and the rows that it was given."""
    if rows > 1:
        with suppress(InputError):  # some ops trace only at fixed sizes; any other fault comes again below
            model = to_graph(flat, _repeated(row, rows), [{0: torch.export.Dim.AUTO}] * len(row))
            # A length that the code fixed, by len() or by looping over rows, is a number or a number's text.
            if not any(value.shape and str(value.shape[0]).isdigit() for value in model.graph.inputs):
                return model, rows
    return to_graph(flat, _repeated(row, 1), [{0: None}] * len(row)), 1


def to_graph(module: torch.nn.Module, examples: list[torch.Tensor], sizes: list[Any]) -> ir.Model:
    """Trace `module(examples)`. `sizes` names the dynamic axes of each, as torch.export takes them."""
    try:
        with patched(*_exporter_patches()):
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


def _exporter_patches() -> Iterator[Patch]:
    yield Patch(sys, "stderr", StringIO())  # a failure prints the partial graph
    config = torch.fx.experimental._config
    if hasattr(config, "backed_size_oblivious"):  # so that a length of one is nothing special
        yield Patch(config, "backed_size_oblivious", True)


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
    """Quote the innermost line of the traceback that is the user's own, or else an RL framework's."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))]
    own = own or [frame for frame in frames if frame.filename.startswith(libraries[1])]
    return f", at {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}" if own else ""


def trace_sequence_model(
    module: torch.nn.Module, example: Sequence[np.ndarray], signature: Signature, lengths: Mapping[str, str]
) -> ir.Model:
    """Trace `module`, which takes a list of tensors. `lengths` names the second axis of each end."""
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    with torch.no_grad(), patched(PADDED_ATTENTION):
        graph = to_graph(module, list(map(torch.from_numpy, example)), [sizes] * len(example))
    _declare_ends(graph, signature, lengths)
    check_exportable(tidy(graph))
    _declare_ends(graph, signature, lengths)  # inference has named the lengths in its own way
    return graph


def _declare_ends(model: ir.Model, signature: Signature, lengths: Mapping[str, str]) -> None:
    specs = signature.having(*Role)
    name_ends(model, [spec.name for spec in specs])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value, spec in zip((*model.graph.inputs, *model.graph.outputs), specs, strict=True):
        value.shape = ir.Shape([BATCH, lengths[spec.name], *spec.shape[1:]])
