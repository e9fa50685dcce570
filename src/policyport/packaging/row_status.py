"""Wrapping a policy's graph so that it refuses a bad row alone, and says why in one more output.

A server batches the requests of many clients, so an op that failed on one row would fail them all.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from policyport.contract.infinity import SIGNS, InfinityLimits
from policyport.contract.names import identifiers
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.spaces import Box, Leaf
from policyport.contract.values import NO_INTEGER_ACTION, Status
from policyport.graph import stages
from policyport.graph.builder import Builder, Tensor, op
from policyport.graph.free_batch import pin_batch
from policyport.graph.tidy import tidy
from policyport.targets.base import PolicyGraph

_READ_NO_NUMBERS = ("Shape", "Size", "IsNaN", "IsInf")

Fault = tuple[Status, Tensor]  # with a boolean for each row


def status_spec(signature: Signature) -> TensorSpec:
    (name,) = identifiers(["status"], reserved=[spec.name for spec in signature.having(*Role)])
    return TensorSpec(name, Role.EXTRA, "int32", ())


def with_row_status(
    policy: PolicyGraph, columns: Sequence[TensorSpec], infinity: InfinityLimits | None
) -> ir.Model:
    """Build the graph. The states in `columns` are scalars, which it takes and gives as [batch, 1]."""
    builder, signature, spaces = Builder(), policy.manifest.signature, policy.manifest.spaces_by_name()
    inputs, given, faults = {}, {}, list[Fault]()
    for spec in signature.inputs:
        inputs[spec.name] = builder.input(spec.name, spec.dtype, (1,) if spec in columns else spec.shape)
        given[spec.name] = inputs[spec.name].reshape(spec.shape)
    for spec in signature.step_inputs:
        faults += _faults(spec, given[spec.name], spaces.get(spec.name))
    if infinity:
        faults.append((Status.NOT_FINITE, _is_beyond(infinity, given)))
    first = next(iter(given.values()))
    is_bad = _status(faults, first) > 0
    for spec in signature.step_inputs:
        given[spec.name] = _in_rows(is_bad, _harmless(spec, spaces.get(spec.name)), given[spec.name])

    known = set(builder.graph)
    results = dict(zip(signature.outputs, builder.inline(policy.onnx, list(given.values())), strict=True))
    nodes = [node for node in builder.graph if node not in known]
    for spec, result in results.items():
        result.typed(spec.shape, spec.dtype)
    inner = [*_guard_lookups(builder, nodes), *_nan_scores(builder, nodes, results)]
    faults += [(status, x) for status, found in inner if (x := _by_row(found, first, policy.fixed_batch))]
    faults += _output_faults(results, policy.manifest.may_give_no_action)

    status, outputs = _status(faults, first), {}
    is_refused = status > 0
    for before, after in signature.state_pairs:
        state = _in_rows(is_refused, given[before.name], results[after])
        outputs[after.name] = state.reshape(inputs[before.name].shape)
    for spec in signature.step_outputs:
        outputs[spec.name] = _in_rows(is_refused, _no_action(spec, spaces.get(spec.name)), results[spec])
    model = builder.build(inputs, outputs | {status_spec(signature).name: status})
    model.graph.sort()
    if policy.fixed_batch:
        pin_batch(model, policy.fixed_batch)
    return tidy(model)


def _faults(spec: TensorSpec, x: Tensor, space: Leaf | None) -> Iterator[Fault]:
    if spec.dtype == "float32":
        yield Status.NAN, _any(op("IsNaN", x))
        low, high = (0, 0) if space is None else (space.low, space.high)
        largest = np.finfo(np.float32).max
        low, high = np.where(low == -np.inf, -np.inf, -largest), np.where(high == np.inf, np.inf, largest)
        if np.isfinite([low, high]).any():
            yield Status.OUTSIDE_SPACE, _any(_is_outside(x, low, high))
    elif space is not None and not isinstance(space, Box):
        yield Status.OUTSIDE_SPACE, _any(_is_outside(x.astype(np.int32), space.low, space.high))
    for start, stop in pairwise(accumulate(spec.mask_groups, initial=0)):
        group = stages.window(x.reshape((sum(spec.mask_groups),)), 1, start, stop).typed((stop - start,))
        yield Status.NO_LEGAL_ACTION, op("Not", _any(group.astype(bool)))


def _output_faults(results: Mapping[TensorSpec, Tensor], may_give_no_action: bool) -> Iterator[Fault]:
    marks = [
        op("IsNaN", x) if spec.dtype == "float32" else op("Equal", x, np.int32(NO_INTEGER_ACTION))
        for spec, x in results.items()
        if may_give_no_action and spec.role is Role.ACTION and spec.dtype in ("float32", "int32")
    ]
    acts = reduce(partial(op, "Or"), (_any(op("Not", x)) for x in marks)) if marks else None
    if acts is not None:
        yield Status.NO_ACTION, op("Not", acts)
    for spec, x in results.items():
        if spec.role in (Role.NEXT_STATE, Role.ACTION) and spec.dtype == "float32":
            is_beyond = _any(op("Not", op("Abs", x) < np.inf))
            yield Status.NOT_FINITE, is_beyond if acts is None else op("And", is_beyond, acts)


def _is_beyond(limits: InfinityLimits, given: Mapping[str, Tensor]) -> Tensor:
    """Do as `InfinityLimits.check`: find the rows whose infinities the policy turns into NaN, unseen."""
    parts = [given[name].reshape((math.prod(given[name].shape),)) for name in limits.spans]
    values, beyond = op("Concat", *parts, axis=1), []
    for sign, infinity in SIGNS.items():
        refuses = [np.ones(part.shape, bool) for part in parts]
        for flags, spans in zip(refuses, limits.spans.values(), strict=True):
            for start, stop in spans[sign]:
                flags[start:stop] = False
        beyond.append(op("And", op("Equal", values, infinity), np.concatenate(refuses)))
    count = op("ReduceSum", op("IsInf", values).astype(np.int32), [1], keepdims=0)
    return op("And", _any(op("Or", *beyond)), count > (1 if limits.any_one else 0))


def _guard_lookups(builder: Builder, nodes: Sequence[ir.Node]) -> Iterator[Fault]:
    """Keep each computed index inside its table, also where no space bounds it."""
    for node in nodes:
        if node.op_type not in ("Gather", "GatherElements"):
            continue
        table, indices = node.inputs
        assert table is not None and indices is not None
        size = table.shape[node.attributes.get_int("axis", 0)] if table.shape else None
        if indices.const_value is None and indices.dtype and isinstance(size, int):
            index = Tensor(builder, indices)
            node.replace_input_with(1, stages.clip(index, -size, size - 1).value)
            yield Status.OUTSIDE_SPACE, _is_outside(index, -size, size - 1)


def _nan_scores(
    builder: Builder, nodes: Sequence[ir.Node], results: dict[TensorSpec, Tensor]
) -> Iterator[Fault]:
    """Find NaN in the floats that decide a choice, which hides it: an argmax of NaN is an ordinary index."""
    choices = {x.value for spec, x in results.items() if spec.role is Role.ACTION and spec.dtype != "float32"}
    for node in reversed(nodes):
        decides = node.op_type == "ArgMax" or choices.intersection(node.outputs)
        if decides and node.op_type not in _READ_NO_NUMBERS:
            for value in filter(None, node.inputs):
                if value.dtype != ir.DataType.FLOAT:
                    choices.add(value)
                elif value.const_value is None:
                    yield Status.NOT_FINITE, op("IsNaN", Tensor(builder, value))


def _by_row(found: Tensor, rows_of: Tensor, fixed_batch: int | None) -> Tensor | None:
    """Say for each row whether any of its flags is set, if an inner tensor's shape shows which those are."""
    shape = list(found.value.shape or ())
    axes = [axis for axis, n in enumerate(shape) if not isinstance(n, int) or (axis, n) == (0, fixed_batch)]
    if len(axes) != 1:
        return None
    others = [axis for axis in range(len(shape)) if axis not in axes]
    rows_first = op("Transpose", found, perm=axes + others)
    flat = op("Reshape", rows_first.astype(np.int32), op("Concat", _row_count(rows_of), [-1], axis=0))
    return (op("ReduceMax", flat, [1], keepdims=0) > 0).typed(())


def _status(faults: Sequence[Fault], rows_of: Tensor) -> Tensor:
    # A row with several faults gets the lowest status.
    status = op("Expand", np.int32(Status.OK), _row_count(rows_of)).typed(())
    for code, found in sorted(faults, key=lambda fault: fault[0], reverse=True):
        status = op("Where", found, np.int32(code), status).typed(())
    return status


def _row_count(x: Tensor) -> Tensor:
    return stages.window(op("Shape", x), 0, 0, 1)


def _is_outside(x: Tensor, low: np.ndarray | int, high: np.ndarray | int) -> Tensor:
    return op("Or", x < _collapsed(low), x > _collapsed(high))


def _collapsed(bound: np.ndarray | int) -> np.ndarray:
    bound = np.asarray(bound)
    return bound.flat[0] if (bound == bound.flat[0]).all() else bound


def _any(flags: Tensor) -> Tensor:
    flat = flags.reshape((math.prod(flags.shape),)).astype(np.int32)
    return (op("ReduceMax", flat, [1], keepdims=0) > 0).typed(())


def _in_rows(is_chosen: Tensor, replacement: Tensor | np.ndarray, x: Tensor) -> Tensor:
    """Give `x` with `replacement` in the chosen rows."""
    dtype = np.int32 if x.dtype == bool else x.dtype  # onnxruntime's Where takes no booleans
    chosen = is_chosen.reshape((1,) * len(x.shape))
    return op("Where", chosen, replacement.astype(dtype), x.astype(dtype)).astype(x.dtype).typed(x.shape)


def _harmless(spec: TensorSpec, space: Leaf | None) -> np.ndarray:
    """Give a legal value, for the policy to compute on in place of a bad one."""
    if spec.mask_groups or space is None:
        return np.array(1 if spec.mask_groups else spec.neutral)
    nearest_zero = np.clip(0, space.low, space.high)
    return nearest_zero if nearest_zero.any() else np.array(0)


def _no_action(spec: TensorSpec, space: Leaf | None) -> np.ndarray:
    """Give a value that a client which reads no status cannot take for an answer, where the type has one."""
    if spec.dtype == "int32":
        return np.array(-1 if space is None or np.all(space.low >= 0) else np.iinfo(np.int32).min)
    return np.array({"float32": np.nan, "uint8": 255, "bool": False}[spec.dtype])
