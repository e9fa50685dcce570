"""The Decision Transformer as a model: its own forward pass, for any batch size and sequence length."""

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.contract import spaces
from policyport.contract.findings import note
from policyport.contract.manifest import Manifest, Provenance, Stage
from policyport.contract.reference import Original, ReferenceInput, ReferenceOutput
from policyport.contract.signature import DYNAMIC, Role, Signature, TensorSpec
from policyport.contract.trace import Arrays
from policyport.frontends.pytorch.tracing import trace_sequence_model
from policyport.sources.base import LoadedGraph, Options, versions
from policyport.sources.decision_transformer.reference import PREDICTIONS, own_forward

_LENGTH = "sequence_length"
_TOKENS = "3*sequence_length"  # a return, a state and an action per step
_OUTPUTS = (*PREDICTIONS, "last_hidden_state")
# Rows and steps. The trace keeps the first.
_CHECKED_SHAPES = ((7, 20), (1, 1), (3, 1), (2, 2), (5, 7), (2, 64))
_TRACED_SHAPE = (5, 7)


def describe_model(model: DecisionTransformerModel, options: Options) -> LoadedGraph:
    options.allow_only(
        ("task", "weights", "rename", "no_normalizer"),
        f"does not apply to --task {options.task}, which exports the bare model. "
        "Leave it out, or export the policy with --task step.",
    )
    rng = np.random.default_rng(0)
    example = _valid_inputs(model, *_TRACED_SHAPE, rng)
    network = _ByPosition(model, list(example))
    inputs, outputs = _specs(example, Role.OBSERVATION), _specs(network.by_name(example), Role.EXTRA)
    signature = Signature(inputs, outputs).renamed(options.request.rename)
    specs = signature.having(*Role)
    lengths = {x.name: _TOKENS if x.path == ("last_hidden_state",) else _LENGTH for x in specs}
    graph = trace_sequence_model(network, list(example.values()), signature, lengths)

    caller = (
        "This is a model, not a policy. Normalising, scaling returns and the history are your job: "
        f"give finite padding, a mask of 0 and 1, and timesteps below {model.config.max_ep_len}."
    )
    manifest = Manifest(
        Provenance("transformers", "DecisionTransformer", versions=versions("transformers", "torch")),
        signature,
        observation_space=spaces.Constant(None),
        action_space=spaces.Constant(None),
        kind="model",
        built_in=(Stage("network", f"{type(model).__name__}, for {options.task}"),),
        findings=(note("bare-model", caller),),
    )

    def reference(query: ReferenceInput) -> ReferenceOutput:
        given = {name: query.observation[(name,)] for name in example}
        return ReferenceOutput(None, extras={(name,): x for name, x in network.by_name(given).items()})

    cases = [_valid_inputs(model, *shape, rng) for shape in _CHECKED_SHAPES]
    named = [{spec.name: case[str(spec.path[0])] for spec in signature.inputs} for case in cases]
    return LoadedGraph(graph, manifest, Original(reference, cases=named))


class _ByPosition(torch.nn.Module):
    def __init__(self, model: DecisionTransformerModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self.own_forward = model, names, own_forward(model)

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs = self.own_forward(self.model, **dict(zip(self.names, tensors, strict=True)))
        return tuple(outputs[name] for name in _OUTPUTS if name in outputs)

    def by_name(self, inputs: Arrays) -> Arrays:
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        with torch.no_grad():
            outputs = self.own_forward(self.model, **tensors)
        return {name: outputs[name].numpy() for name in _OUTPUTS if name in outputs}


def _valid_inputs(model: DecisionTransformerModel, rows: int, steps: int, rng: np.random.Generator) -> Arrays:
    """Make sequences as training gives them. Every other row is padded, mostly on the left."""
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
