"""Small policies made directly as ONNX, so that these tests need no training framework."""

from dataclasses import replace

import numpy as np

from policyport import targets
from policyport.contract import spaces
from policyport.contract.manifest import Manifest, Provenance
from policyport.contract.signature import Role, Signature, TensorSpec, specs_of
from policyport.graph.builder import Builder, op
from policyport.runtime.policy import Policy
from policyport.runtime.runners import open_policy
from policyport.targets.base import PolicyGraph, TargetOptions


def dense(x, columns, seed):
    weights = np.random.default_rng(seed).standard_normal((x.shape[0], columns)) / np.sqrt(x.shape[0])
    return op("MatMul", x, weights.astype(np.float32)) + np.linspace(-0.1, 0.1, columns)


def graph_of(observation_space, action_space, state, compute, rename=None):
    """`compute` takes the inputs in the signature's order, and returns the outputs in that order."""
    before = [TensorSpec(f"state_{name}", Role.STATE, *kind, (name,)) for name, kind in state.items()]
    after = [replace(spec, name=f"next_{spec.name}", role=Role.NEXT_STATE) for spec in before]
    signature = Signature(
        (*specs_of(observation_space, "obs", Role.OBSERVATION), *before),
        (*after, *specs_of(action_space, "action", Role.ACTION)),
    ).renamed(rename or {})
    builder = Builder()
    inputs = {spec.name: builder.input(spec.name, spec.dtype, spec.shape) for spec in signature.inputs}
    outputs = dict(zip((spec.name for spec in signature.outputs), compute(*inputs.values()), strict=True))
    source = Provenance("test */ #error", "trigraph ??/")
    return PolicyGraph(
        builder.build(inputs, outputs), Manifest(source, signature, observation_space, action_space)
    )


def feed_forward(width=64, depth=2, seed=0):
    def compute(x):
        for layer in range(depth):
            x = op("Relu", dense(x, width, seed + layer))
        return [dense(x, 3, seed)]

    return graph_of(spaces.box((5,)), spaces.box((3,)), {}, compute)


def recurrent():
    """Its state is also swapped, shifted, kept and returned: every way to read what is being overwritten."""

    def compute(x, h, a, b, history, kept, steps):
        next_h = op("Tanh", dense(x, 20, 0) + dense(h, 20, 1))
        shifted = op("Concat", op("Slice", history, [2], [6], [1]), op("Slice", x, [0], [2], [1]), axis=1)
        scores = dense(next_h, 6, 2) + a - b + history + kept + op("Sin", steps.astype(np.float32))
        action = op("ArgMax", scores, axis=1, keepdims=0).astype(np.int32)
        return [next_h, b + dense(x, 6, 3), a, shifted, kept, steps + 1, action]

    six = ("float32", (6,))
    state = {
        "h": ("float32", (20,)),
        "a": six,
        "b": six,
        "history": six,
        "kept": six,
        "steps": ("int32", (1,)),
    }
    return graph_of(spaces.box((5,)), spaces.Discrete(6), state, compute)


def mixed(rename=None):
    """Inputs of every type, at sizes that need padding between them."""
    parts = {
        "flags": spaces.box((3,), "bool"),
        "position": spaces.box((2, 2)),
        "image": spaces.box((5,), "uint8"),
        "level": spaces.Discrete(4),
    }

    def compute(*inputs):
        flat = [x.astype(np.float32).reshape((int(np.prod(x.shape)),)) for x in inputs]
        return [dense(op("Concat", *flat, axis=1) / 100, 2, 0)]

    return graph_of(spaces.Dict(parts), spaces.box((2,)), {}, compute, rename)


def write(graph, folder, target="c", prefix="policy"):
    """The manifest of `graph`, once it is written in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    return replace(
        graph.manifest, targets={target: targets.write(target, graph, folder, TargetOptions(prefix=prefix))}
    )


def runner(graph, folder, target="c"):
    return open_policy(target, folder, write(graph, folder, target))


def policy(graph, folder, target="c"):
    return Policy(graph.manifest, runner(graph, folder, target))


def random_rows(graph, rows, seed=0):
    rng = np.random.default_rng(seed)
    highest = {"bool": 1, "uint8": 255, "int32": 3}
    return {
        spec.name: (
            rng.integers(0, highest[spec.dtype] + 1, (rows, *spec.shape))
            if spec.dtype in highest
            else rng.standard_normal((rows, *spec.shape))
        ).astype(spec.dtype)
        for spec in graph.manifest.signature.inputs
    }
