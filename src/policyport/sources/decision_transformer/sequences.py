"""The Decision Transformer as a model: its own forward pass, for any batch size and sequence length."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from transformers import DecisionTransformerModel

from policyport.graph.builder import BATCH, name_ends
from policyport.graph.tidy import check_exportable, tidy
from policyport.sources.captured import Captured, SourceOptions, flags, versions
from policyport.sources.decision_transformer.forward import Forward, own_forward
from policyport.sources.pytorch.tracing import to_graph
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest, Source, Stage
from policyport.spec.reference import Answer, Original, Query
from policyport.spec.signature import DYNAMIC, Role, Signature, TensorSpec
from policyport.spec.trace import Arrays

_LENGTH = "sequence_length"
_TOKENS = "3*sequence_length"  # a return, a state and an action per step
_OUTPUTS = ("state_preds", "action_preds", "return_preds", "last_hidden_state")
_CHECKED_SHAPES = (
    (7, 20),
    (1, 1),
    (3, 1),
    (2, 2),
    (5, 7),
    (2, 64),
)  # rows and steps; the trace keeps the first
_TRACED_SHAPE = (5, 7)


def capture_model(model: DecisionTransformerModel, task: str, options: SourceOptions) -> Captured:
    ignored = ("task", "weights", "rename", "trust", *["normalizer"] * (options.normalizer is False))
    if others := [name for name in options.given() if name not in ignored]:
        raise InputError(
            f"{flags(others)} does not apply to --task {task}, which exports the bare model. "
            "Leave it out, or export the policy with --task step."
        )
    rng = np.random.default_rng(0)
    example = _valid_inputs(model, *_TRACED_SHAPE, rng)
    network, forward = _ByPosition(model, list(example)), own_forward(model)
    outputs = _answer(forward, example)
    signature = Signature(_specs(example, Role.OBSERVATION), _specs(outputs, Role.EXTRA)).renamed(
        options.rename
    )
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    with torch.no_grad(), _zeros_where_nothing_is_seen():
        graph = to_graph(network, list(map(torch.from_numpy, example.values())), [sizes] * len(example))
    _declare_ends(graph, signature)
    check_exportable(tidy(graph))
    _declare_ends(graph, signature)  # inference has named the lengths in its own way
    manifest = Manifest(
        Source("transformers", "DecisionTransformer", versions=versions("transformers", "torch")),
        signature,
        observation_space=spaces.Constant(None),
        action_space=spaces.Constant(None),
        kind="model",
        built_in=(Stage("network", f"{type(model).__name__}, for {task}"),),
        notes=(
            "This is a model, not a policy. Normalising, scaling returns and the history are your job: "
            f"give finite padding, a mask of 0 and 1, and timesteps below {model.config.max_ep_len}.",
        ),
    )

    def reference(query: Query) -> Answer:
        given = {name: query.observation[(name,)] for name in example}
        return Answer(None, extras={(name,): x for name, x in _answer(forward, given).items()})

    cases = [_valid_inputs(model, *shape, rng) for shape in _CHECKED_SHAPES]
    named = [{spec.name: case[str(spec.path[0])] for spec in signature.inputs} for case in cases]
    return Captured(graph, manifest, Original(reference, cases=named))


class _ByPosition(torch.nn.Module):
    def __init__(self, model: DecisionTransformerModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self.own_forward = model, names, own_forward(model)

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs = self.own_forward(**dict(zip(self.names, tensors, strict=True)))
        return tuple(outputs[name] for name in _OUTPUTS if name in outputs)


def _zeros_where_nothing_is_seen() -> AbstractContextManager[Any]:
    """Fused attention gives zeros for a step that sees only padding. Its export would not."""
    fused = torch.nn.functional.scaled_dot_product_attention

    def attention(*arguments: Any, attn_mask: torch.Tensor | None = None, **keywords: Any) -> torch.Tensor:
        result = fused(*arguments, attn_mask=attn_mask, **keywords)
        if attn_mask is None or attn_mask.is_floating_point():
            return result
        return result * attn_mask.float().amax(dim=-1, keepdim=True)

    return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention)


def _answer(forward: Forward, inputs: Arrays) -> Arrays:
    with torch.no_grad():
        outputs = forward(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    return {name: outputs[name].numpy() for name in _OUTPUTS if name in outputs}


def _valid_inputs(model: DecisionTransformerModel, rows: int, steps: int, rng: np.random.Generator) -> Arrays:
    """Sequences as training gives them. Every other row is padded, mostly on the left."""
    config = model.config
    padding = rng.integers(steps, size=(rows, 1)) * (np.arange(rows)[:, None] % 2)
    mask = np.arange(steps) >= padding
    mask[3::4] = mask[3::4, ::-1]
    times = rng.integers(config.max_ep_len, size=(rows, 1)) + np.arange(steps)
    times[0, -1] = config.max_ep_len
    return {
        "states": rng.standard_normal((rows, steps, config.state_dim), np.float32),
        "actions": rng.uniform(-1, 1, (rows, steps, config.act_dim)).astype(np.float32),
        "timesteps": (np.minimum(times, config.max_ep_len - 1) * mask).astype(np.int64),
        "returns_to_go": rng.uniform(-1, 4, (rows, steps, 1)).astype(np.float32),
        "attention_mask": mask.astype(np.float32),
    }


def _specs(arrays: Arrays, role: Role) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(name, role, array.dtype.name, (DYNAMIC, *array.shape[2:]), (name,))
        for name, array in arrays.items()
    )


def _declare_ends(model: ir.Model, signature: Signature) -> None:
    specs = signature.having(*Role)
    name_ends(model, [spec.name for spec in specs])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value, spec in zip((*model.graph.inputs, *model.graph.outputs), specs, strict=True):
        length = _TOKENS if spec.path == ("last_hidden_state",) else _LENGTH
        value.shape = ir.Shape([BATCH, length, *spec.shape[1:]])
