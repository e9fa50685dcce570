"""Refuse a live model whose action rests on Python's memory, clocks or random draws."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from policyport.frontends.purity.examining import examine
from policyport.frontends.purity.trials import Trial
from policyport.frontends.purity.values import contents


def require_pure(model: Any, call: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> None:
    """Compare what TensorFlow traces of `call`, which acts with `model` on tensors of these `specs`."""
    row = [tf.ones([length or 1 for length in spec.shape], spec.dtype) for spec in specs]

    def outcome(trial: Trial) -> Any:
        # AutoGraph would rewrite the code that is watched. A model that needs it is only run.
        with suppress(tf.errors.OperatorNotAllowedInGraphError):
            traced = tf.function(lambda *parts: call(*parts), autograph=False).get_concrete_function(*specs)
            return _ops_behind(traced.graph)
        return contents(tf.nest.flatten(call(*row)))

    examine(model, lambda: call(*row), outcome).require_pure()


def _ops_behind(graph: Any) -> list[int]:
    """Hash the ops and constants that lead to each output, whatever their names."""
    hashes = {
        inner.op.name: hash(id(outer) if outer.dtype == tf.resource else contents(outer))
        for outer, inner in graph.captures
    }
    for op in graph.get_operations():
        settings = sorted((key, _described(graph, x)) for key, x in op.node_def.attr.items())
        operands = [(hashes.get(x.op.name), x.value_index) for x in op.inputs]
        hashes.setdefault(op.name, hash((op.type, *settings, *operands)))
    return [hashes[x.op.name] for x in graph.outputs]


def _described(graph: Any, setting: Any) -> Any:
    if not setting.HasField("func"):
        return setting.SerializeToString(deterministic=True)
    body = graph._get_function(setting.func.name).cached_definition  # such as a branch of tf.cond
    values = (x.attr["value"].SerializeToString() if x.op == "Const" else b"" for x in body.node_def)
    return tuple(zip((x.op for x in body.node_def), values, strict=True))
