"""Assembling a whole policy: an adapter adds its network between the shared stages, and gets a Captured."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from policyport.graph import stages
from policyport.graph.builder import Builder, Tensor
from policyport.graph.tidy import check_exportable, first_outputs, tidy
from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.learning import Offer, check_heads, check_memoryless
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest, Source, Stage
from policyport.spec.names import identifiers
from policyport.spec.reference import Answer, Original, Query, Reference, Spread
from policyport.spec.signature import EPISODE_START, STANDARD_EXTRAS, Role, Signature, TensorSpec, specs_of
from policyport.spec.spaces import KeyPath, Space, contract_dtype, describe, leaves


class Acted(NamedTuple):
    """What a policy gives for a batch: graph tensors, or torch tensors while it is being traced."""

    action: dict[KeyPath, Any]
    extras: dict[KeyPath, Any]
    scores: dict[KeyPath, Any]  # as in `Answer.scores`, but what a forbidden choice scores does not matter


class Preprocessor(Protocol):
    """A step between the environment and the network."""

    def build(self, pipeline: Pipeline) -> None:
        """Change `pipeline.observation` and `pipeline.space`."""

    def apply(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        """The same for the reference, by the framework's own means. `memory` is None as an episode starts."""


class Pipeline:
    """A policy's graph, signature and description, built up together."""

    def __init__(self, observation_space: Space, options: SourceOptions) -> None:
        self.options = options
        self.builder = Builder()
        self.observation_space = observation_space
        self.preprocessors: list[Preprocessor] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.fixed_batch: int | None = None
        # Hints for verification, by the path of an observation or the role of another input.
        self.spreads: dict[KeyPath | Role, Spread] = {}
        self.example: dict[KeyPath, np.ndarray] = {}
        self._stages: list[Stage] = []
        self._inputs: dict[TensorSpec, Tensor] = {}
        self._next_state: dict[Tensor, Tensor] = {}
        # The observation and its space, as they are after the preprocessors so far.
        self.space = observation_space
        specs = specs_of(observation_space, "obs", Role.OBSERVATION)
        self.observation = {spec.path: self._input(spec) for spec in specs}
        if not specs:
            raise InputError("The observation holds no numbers. Pass an example with at least one array.")

    def stage(self, name: str, detail: str = "") -> None:
        """Record a step that was built in."""
        self._stages.append(Stage(name, detail))

    def preprocess(self, steps: Sequence[Preprocessor]) -> None:
        for step in steps:
            step.build(self)
            self.preprocessors.append(step)

    def state(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        """Memory that is all zeros as an episode starts. Say what it becomes with `carry`."""
        return self._input(TensorSpec(self._free(f"state_{name}"), Role.STATE, dtype, tuple(shape), (name,)))

    def carry(self, state: Tensor, next_state: Tensor) -> None:
        self._next_state[state] = next_state

    def noise(self, name: str, shape: Sequence[int], kind: str, neutral: float = 0.0) -> Tensor:
        spec = TensorSpec(self._free(f"noise_{name}"), Role.NOISE, "float32", tuple(shape), (name,))
        return self._input(replace(spec, noise=kind, neutral=neutral))

    def gumbel_noise(self, name: str, shape: Sequence[int]) -> Tensor:
        return stages.gumbel(self.noise(name, shape, "uniform", stages.NEUTRAL_GUMBEL))

    def epsilon_greedy(self, greedy: Tensor, choices: int, epsilon: float, allowed: Tensor | None) -> Tensor:
        explore = self.noise("explore", (1,) * len(greedy.shape), "uniform", neutral=1.0)
        choice = self.noise("choice", (*greedy.shape, choices), "uniform", neutral=0.5)
        self.stage("sample", f"epsilon-greedy, with epsilon {epsilon:g}")
        return stages.epsilon_greedy(greedy, epsilon, explore, choice, allowed)

    def scalar(self, role: Role) -> Tensor:
        """The `reward` or `target_return` input."""
        return self._input(TensorSpec(role.value, role, "float32", ()))

    def action_mask(self, groups: Sequence[int]) -> Tensor:
        spec = TensorSpec("action_mask", Role.ACTION_MASK, "bool", (sum(groups),), mask_groups=tuple(groups))
        return self._input(spec)

    def inputs_for(self, role: Role) -> list[Tensor]:
        return [tensor for spec, tensor in self._inputs.items() if spec.role is role]

    def mark_mask(self, path: KeyPath, groups: Sequence[int]) -> None:
        """Say that a part of the observation is a mask, in which each group needs a legal action."""
        self._inputs = {
            replace(spec, mask_groups=tuple(groups))
            if (spec.role, spec.path) == (Role.OBSERVATION, path)
            else spec: x
            for spec, x in self._inputs.items()
        }

    def finish(
        self,
        source: Source,
        action_space: Space,
        acted: Acted,
        reference: Reference,
        *,
        constant_outputs: Mapping[str, Any] | None = None,
        episode_length: int = 0,
        learning: Callable[[], Offer] | None = None,
    ) -> Captured:
        """`reference` takes the observation as it is after the preprocessors. `learning` serves --train."""
        self._check_against_options(action_space, acted)
        offer = self._offer(learning, action_space)
        order = list(Role)
        inputs = dict(sorted(self._inputs.items(), key=lambda item: order.index(item[0].role)))
        outputs = self._outputs(inputs, action_space, acted)
        signature = Signature(tuple(inputs), tuple(outputs)).renamed(self.options.rename)
        scores = {
            spec.name: (_score_spec(spec, acted.scores[spec.path]), acted.scores[spec.path])
            for spec in signature.having(Role.ACTION)
            if spec.path in acted.scores
        }
        ends = [*zip(signature.outputs, outputs.values(), strict=True), *scores.values()]
        graph = self.builder.build(
            {spec.name: tensor for spec, tensor in zip(signature.inputs, inputs.values(), strict=True)},
            {spec.name: tensor.astype(spec.dtype).reshape(spec.shape) for spec, tensor in ends}
            | (offer.outputs if offer else {}),
        )
        whole = tidy(graph, offer.parameters if offer else ())
        check_exportable(whole)
        one_row_only = self.fixed_batch == 1
        graph = self._for_any_batch(first_outputs(whole, len(ends)) if offer else whole)
        manifest = Manifest(
            source,
            signature,
            self.observation_space,
            action_space,
            built_in=tuple(self._stages),
            notes=(*self.notes, *self.warnings),
            constant_outputs=dict(constant_outputs or {}),
        )
        original = Original(self._preprocessed(reference), *self._hints(signature), episode_length)
        score_specs = {name: spec for name, (spec, _) in scores.items()}
        learnable = offer.finished(whole, manifest, self.preprocessors, one_row_only) if offer else None
        return Captured(
            graph, manifest, original, score_specs, self.fixed_batch, tuple(self.warnings), learnable
        )

    def _offer(self, learning: Callable[[], Offer] | None, action_space: Space) -> Offer | None:
        if not self.options.train:
            return None
        check_memoryless(has_state=bool(self._next_state))
        offer = learning() if learning else None
        if offer:
            check_heads(offer.heads, action_space)
        return offer

    def _for_any_batch(self, graph: ir.Model) -> ir.Model:
        if self.fixed_batch != 1:
            return graph
        from policyport.graph.free_batch import free_batch, pin_batch

        if freed := free_batch(graph):
            self.fixed_batch = None
            return freed
        pin_batch(graph, 1)
        self.notes.append("The batch is fixed at 1, as the network is written. `predict` runs row by row.")
        return graph

    def _input(self, spec: TensorSpec) -> Tensor:
        self._inputs[spec] = self.builder.input(spec.name, spec.dtype, spec.shape)
        return self._inputs[spec]

    def _free(self, name: str) -> str:
        return identifiers([name], reserved=(spec.name for spec in self._inputs))[0]

    def _check_against_options(self, action_space: Space, acted: Acted) -> None:
        shape, shapes = (
            self.options.obs_shape,
            [leaf.shape for leaf in leaves(self.observation_space).values()],
        )
        if shape is not None and shape not in shapes:
            raise InputError(
                f"--obs-shape is {shape}, but the policy takes {describe(self.observation_space)}. "
                "Correct it or leave it out."
            )
        if self.options.env:
            self.options.env.check_actions(action_space)
            self.warnings += self.options.env.other_bounds(action_space)
        if missing := [name for name in self.options.outputs if (name,) not in acted.extras]:
            raise InputError(
                f"This policy has no {', '.join(missing)} to output. Leave that out of --outputs: Q-learning "
                "policies have q_values, discrete stochastic ones logits, stochastic ones log_prob, and "
                "on-policy actor-critics value."
            )

    def _outputs(
        self, inputs: Mapping[TensorSpec, Tensor], action_space: Space, acted: Acted
    ) -> dict[TensorSpec, Tensor]:
        outputs = {
            replace(spec, name=f"next_{spec.name}", role=Role.NEXT_STATE): self._next_state[tensor]
            for spec, tensor in inputs.items()
            if spec.role is Role.STATE
        }
        outputs |= {spec: acted.action[spec.path] for spec in specs_of(action_space, "action", Role.ACTION)}
        rank: dict[KeyPath, int] = {(name,): position for position, name in enumerate(STANDARD_EXTRAS)}
        paths = sorted(acted.extras, key=lambda path: rank.get(path, len(rank)))
        taken = [EPISODE_START, *(spec.name for spec in (*inputs, *outputs))]
        for name, path in zip(identifiers(("_".join(map(str, p)) for p in paths), taken), paths, strict=True):
            extra = acted.extras[path]
            outputs[TensorSpec(name, Role.EXTRA, contract_dtype(extra.dtype), extra.shape, path)] = extra
        return outputs

    def _hints(self, signature: Signature) -> tuple[dict[str, Spread], dict[str, np.ndarray]]:
        names: dict[KeyPath | Role, str] = {
            s.path if s.role is Role.OBSERVATION else s.role: s.name for s in signature.step_inputs
        }
        return (
            {names[key]: spread for key, spread in self.spreads.items()},
            {names[path]: row for path, row in self.example.items()},
        )

    def _preprocessed(self, reference: Reference) -> Reference:
        steps = list(self.preprocessors)

        def act(query: Query) -> Answer:
            memories, state = query.state or ([None] * len(steps), None)
            observation, kept = query.observation, []
            for step, memory in zip(steps, memories, strict=True):
                observation, memory = step.apply(observation, memory)
                kept.append(memory)
            answer = reference(replace(query, observation=observation, state=state))
            return replace(answer, state=(kept, answer.state))

        return act


def _score_spec(action: TensorSpec, scores: Tensor) -> TensorSpec:
    shape = (*action.shape, scores.shape[-1])
    return TensorSpec(f"scores of {action.name}", Role.EXTRA, "float32", shape, ("scores", *action.path))
