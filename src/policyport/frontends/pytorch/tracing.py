"""Trace PyTorch with torch.export: a step on graph tensors, or a model of whole sequences."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError, first_line, raise_if_ours
from policyport.contract.findings import note
from policyport.contract.signature import Role, Signature
from policyport.contract.spaces import KeyPath
from policyport.frontends import trees
from policyport.frontends.patches import patched
from policyport.frontends.purity.watching import Watch, watching
from policyport.frontends.pytorch.calling import describe_tensors, without_endless_loop
from policyport.frontends.pytorch.draws import Sampler
from policyport.frontends.pytorch.exporting import ReadsValues, to_graph, to_program
from policyport.frontends.pytorch.greedy import WithNoise
from policyport.frontends.pytorch.hazards import noting_size_branches, row_mixing_op
from policyport.frontends.pytorch.lines import users_line
from policyport.frontends.pytorch.memory import holding, plain_tensors
from policyport.frontends.pytorch.purity import examine
from policyport.frontends.pytorch.saved_names import name_layers
from policyport.frontends.pytorch.substitutes import PADDED_ATTENTION, traceable_pytorch
from policyport.frontends.pytorch.ways import Ways
from policyport.frontends.step import Noise, StepInput, StepOutput, TracedStep
from policyport.graph.builder import BATCH, Tensor, name_inputs_and_outputs, op
from policyport.graph.tidy import check_exportable, tidy

_ROWS = 5  # not 1, which the exporter takes for a constant, and unlikely to be a layer's width
_OTHER_ROWS = 3


def trace_step(
    module: torch.nn.Module,
    step: Callable[[StepInput], StepOutput],
    inputs: StepInput,
    example: StepInput,
    noise: Noise | None,
    limit: LoopLimit,
    *,
    one_row_only: bool = False,
    noise_names: Sequence[str] = (),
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
        shares_draws = rows > 1 and not _draws_by_row(flat, row, sampler)
        if shares_draws:
            rows, results = _rehearse(flat, row, one_row_only=True)
        if rows == 1:
            sampler.take_as_one_row()
        purity = examine(module, lambda: flat.call(_repeated(row, rows)))
        purity.require_pure()
        flat.keep_apart(plain_tensors(module, purity.written))
        graph = ways = None
        with suppress(ReadsValues):
            graph, rows, batch = _export(flat, row + sampler.neutral(), rows, purity.watch)
        if graph is None:
            rows, batch, results = 1, "", _rehearse(flat, row, one_row_only=True)[1]
            ways = _explore(flat, row, sampler, limit)
            graph = ways.trace(flat, row + sampler.neutral())
        draws = sampler.declare(noise, noise_names) if noise else []

    name_layers(graph, module)
    # A bare squeeze() drops the batch axis from a batch of one.
    loses_batch = rows == 1 or any(_squeezes_all(node) for node in graph.graph)
    feeds, outputs = [*tensors.values(), *draws], {}
    traced: Sequence[Tensor] = feeds[0].builder.call(graph, feeds)
    for (path, result), output in zip(results.items(), ways.joined(traced) if ways else traced, strict=True):
        shape, dtype = result.shape[1:], output.dtype if ways else result.numpy().dtype
        outputs[path] = (op("Reshape", output, [-1, *shape]) if loses_batch else output).typed(shape, dtype)
    batch = "draws for a whole batch at once" if shares_draws else batch
    text = f"The policy {batch}. The export acts on each row as the policy does on that row alone."
    findings = [*([note("rows-act-alone", text)] if batch else []), *(ways.findings if ways else [])]
    forcing = ways.forcing if ways else None
    return TracedStep(
        trees.filled(flat.output, outputs), rows == 1, findings, forcing=forcing, drawing=WithNoise
    )


def _explore(flat: "_FlatStep", row: list[torch.Tensor], sampler: Sampler, limit: LoopLimit) -> Ways:
    """Find the ways through the step, and hold each of them to what the example's own way was held to."""

    def run() -> Sequence[torch.Tensor]:
        results = flat(row)
        sampler.take_as_one_row()
        return results

    ways = Ways.through(flat.policy, run, limit)
    purity = examine(flat.policy, lambda: flat.call(row), ways)
    purity.require_pure()
    flat.keep_apart(plain_tensors(flat.policy, purity.written))
    return ways


class _FlatStep(torch.nn.Module):
    """The exporter gets a step in this form, with tensors in and out by position. Noise comes last."""

    def __init__(
        self, module: torch.nn.Module, step: Callable[..., StepOutput], inputs: StepInput, sampler: Sampler
    ) -> None:
        super().__init__()
        self.policy, paths = module, list(trees.arrays(inputs))
        logs: dict[str, torch.Tensor] = {}  # the exporter refuses a write to these, but not to copies of them

        def call(tensors: list[torch.Tensor]) -> StepOutput:
            sampler.begin(tensors[len(paths) :])
            copies = (x.clone() for x in tensors)  # the step may write to them
            with holding(module, logs), without_endless_loop():
                return step(trees.filled(inputs, dict(zip(paths, copies, strict=False))))

        self.keep_apart = logs.update
        self.call = call  # a closure, because the exporter copies and restores a module's attributes

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(map(_as_tensor, trees.arrays(self.call(tensors)).values()))

    def rehearse(self, tensors: list[torch.Tensor]) -> dict[KeyPath, torch.Tensor]:
        self.output = self.call(tensors)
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
            f"{users_line(error)}\n"
            "Check that --env, --obs-shape or example= describes one observation, without a batch axis."
        ) from error
    return 1, {path: x if x.shape[:1] == (1,) else x.unsqueeze(0) for path, x in results.items()}


def _draws_by_row(flat: _FlatStep, row: Sequence[torch.Tensor], sampler: Sampler) -> bool:
    """Tell whether each draw of the rehearsal has an axis along which every row gets its own numbers."""
    if not (earlier := sampler.drawn):
        return True
    try:
        flat.call(_repeated(row, _OTHER_ROWS))
    except Exception:
        return False
    return sampler.find_batch_axes(earlier, _ROWS, _OTHER_ROWS)


def _export(
    flat: _FlatStep, row: Sequence[torch.Tensor], rows: int, eager: Watch
) -> tuple[ir.Model, int, str]:
    """Trace for any number of rows, or else for one.

    Also returns the rows that the graph was given, and how the result for one row depends on the batch.
    """
    batch = ""
    if rows > 1:
        with suppress(InputError):  # some ops trace only at fixed sizes; any other fault comes again below
            with noting_size_branches() as branches:
                program = _program(flat, _repeated(row, rows), torch.export.Dim.AUTO, eager)
            if branches:
                batch = f"branches on the batch size, at {branches[0]}"
            elif mixing := row_mixing_op(program):
                batch = f"lets the rows of a batch affect each other, in {mixing}"
            elif _takes_any_rows(program):
                return to_graph(program), rows, ""
    graph = to_graph(_program(flat, _repeated(row, 1), None, eager))
    if rows > 1 and not batch and _depends_on_batch(flat, row):
        batch = "acts otherwise in a larger batch"
    return graph, 1, batch


def _program(flat: _FlatStep, tensors: list[torch.Tensor], size: Any, eager: Watch) -> Any:
    """Trace, unless the policy catches an error that only tracing causes, and so takes another branch."""
    with watching() if eager.can_swallow_errors else nullcontext(eager) as traced:
        program = to_program(flat, tensors, [{0: size}] * len(tensors))
    for place, error in traced.errors.items():
        if place not in eager.errors and isinstance(error, RuntimeError):
            raise ReadsValues(f"The policy hides an error of tracing, at {place}.") from error
    return program


def _takes_any_rows(program: Any) -> bool:
    """Tell whether the number of rows is still free. Code may fix it, by len() or by looping over rows."""
    names = program.graph_signature.user_inputs
    lengths = (node.meta["val"].shape[0] for node in program.graph.nodes if node.name in names)
    return not any(str(length).isdigit() for length in lengths)


def _depends_on_batch(flat: _FlatStep, row: Sequence[torch.Tensor]) -> bool:
    """Tell whether many copies of one row get another result than it gets alone."""
    rows = min(max(2**18 // sum(x.numel() for x in row), _ROWS), 2**12 + 1)
    with suppress(Exception):
        alone, many = flat(_repeated(row, 1)), flat(_repeated(row, rows))
        pairs = ((x.flatten().float(), y[0].flatten().float()) for x, y in zip(alone, many, strict=True))
        return not all(torch.allclose(*pair, 1e-3, 1e-3, equal_nan=True) for pair in pairs)
    return False


def _squeezes_all(node: ir.Node) -> bool:
    if node.op_type != "Squeeze" or len(node.inputs) != 1:
        return False
    producer = node.inputs[0].producer() if node.inputs[0] else None
    return producer is None or producer.op_type != "Shape"


def trace_sequence_model(
    module: torch.nn.Module, example: Sequence[np.ndarray], signature: Signature, lengths: Mapping[str, str]
) -> ir.Model:
    """Trace `module` on a list of tensors. `lengths` names the second axis of each input and output."""
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    with torch.no_grad(), patched(PADDED_ATTENTION):
        graph = to_graph(to_program(module, list(map(torch.from_numpy, example)), [sizes] * len(example)))
    _declare_signature(graph, signature, lengths)
    check_exportable(tidy(graph))
    _declare_signature(graph, signature, lengths)  # inference has named the lengths in its own way
    return graph


def _declare_signature(model: ir.Model, signature: Signature, lengths: Mapping[str, str]) -> None:
    specs = signature.having(*Role)
    name_inputs_and_outputs(model, [spec.name for spec in specs])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value, spec in zip((*model.graph.inputs, *model.graph.outputs), specs, strict=True):
        value.shape = ir.Shape([BATCH, lengths[spec.name], *spec.shape[1:]])
