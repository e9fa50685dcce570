"""A TF-Agents policy as traced values: what capture converts, and what gradients are taken of."""

from __future__ import annotations

import numpy as np

from policyport.sources.tensorflow import patterns
from policyport.sources.tensorflow.agent_reference import initial_state
from policyport.sources.tensorflow.draws import Draws
from policyport.sources.tensorflow.probes import batch_sizes, probe
from policyport.sources.tensorflow.saved_model import SavedModel
from policyport.sources.tensorflow.specs import read_specs
from policyport.sources.tensorflow.tracing import Tracer
from policyport.sources.tensorflow.values import Value
from policyport.spec import spaces
from policyport.spec.spaces import KeyPath, Leaf

# What a policy computes: "action", "state", "scores" or "extra", and then the path within that.
Ends = dict[tuple[str, KeyPath], Value]
VALUE_OUTPUT = "info/value_prediction"


class TracedAgent:
    """The `action` signature of a PolicySaver folder, traced down to plain ops."""

    def __init__(self, saved: SavedModel, with_value: bool = False) -> None:
        self.saved, self.specs = saved, read_specs(saved)
        self.batches = batch_sizes(self.specs.rows)
        self.initial_state = initial_state(saved, self.specs)
        self._rng = np.random.default_rng(0)
        self.inputs = self._probes()
        keys = {("action", path): key for path, key in self.specs.action.keys.items()}
        keys |= {("state", path): key for path, key in self.specs.next_state.items()}
        outputs = saved.outputs("action")
        if with_value and VALUE_OUTPUT in outputs:
            keys["extra", ("value",)] = VALUE_OUTPUT
        tracer = Tracer(saved.meta.graph_def, saved.variable, self.batches)
        assert saved.session  # which is what checks the graph
        given = {port.tensor: self.inputs[key] for key, port in saved.inputs("action").items()}
        ends = tracer.trace(given, [outputs[key].tensor for key in keys.values()])
        self.ends: Ends = dict(zip(keys, ends, strict=True))
        self.has_correlated_noise = tracer.has_correlated_noise
        self.greedy = Draws(self.ends, self.batches, None)
        found = {
            path: patterns.scores_of(self.greedy.ends["action", path]) for path in self.specs.action.keys
        }
        self.scores = {path: scores for path, scores in found.items() if scores is not None}

    @property
    def samples(self) -> bool:
        return bool(self.greedy.kinds) or self.has_correlated_noise

    def _probes(self) -> dict[str, Value]:
        ports, specs = self.saved.inputs("action"), self.specs
        leaves: dict[str, Leaf] = {key: spaces.box(port.row_shape, port.dtype) for key, port in ports.items()}
        leaves |= {
            specs.observation.keys[path]: x for path, x in spaces.leaves(specs.observation.space).items()
        }
        return {
            key: probe(key, leaf, ports[key].dtype, self.batches, self._rng) for key, leaf in leaves.items()
        }
