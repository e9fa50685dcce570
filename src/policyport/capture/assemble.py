"""The one assembler: observation steps, state, the network, its choice, action steps and extra outputs."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from policyport.capture.choosing import choose, explore, scores_of
from policyport.capture.heads import ActionHead
from policyport.capture.inputs import PolicyInputs
from policyport.capture.outline import Outline
from policyport.capture.surroundings import Surroundings
from policyport.capture.training import TrainingHeads, autodiff_of, training_heads, with_inner_choices
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest, Stage
from policyport.contract.names import identifiers
from policyport.contract.reference import Original, Witness
from policyport.contract.signature import (
    EPISODE_START,
    STANDARD_EXTRAS,
    Role,
    Signature,
    TensorSpec,
    specs_of,
)
from policyport.contract.spaces import KeyPath
from policyport.contract.training import Autodiff, Head
from policyport.frontends import trees
from policyport.frontends.step import StepInput, StepOutput, TracedStep
from policyport.graph.builder import Tensor
from policyport.graph.offsets import large_offsets
from policyport.graph.tidy import check_exportable, first_outputs, tidy
from policyport.sources.base import LoadedPolicy, Request
from policyport.steps.observations import Normalize

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingGraph:
    graph: ir.Model  # the policy's, with the heads as its last outputs, and no parameter folded away
    parameters: Sequence[str]
    heads: Mapping[Head, str]  # the output that holds each
    one_row_only: bool
    library: str  # the one behind `autodiff`
    autodiff: Autodiff | None
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Captured:
    graph: ir.Model  # its outputs are the signature's, and then `scores`
    manifest: Manifest
    original: Original
    fixed_batch: int | None = None
    scores: Mapping[str, TensorSpec] = field(default_factory=dict)  # by the action that they decide
    training: TrainingGraph | None = None


def assemble(outline: Outline) -> Captured:
    """Build the graph, the manifest and the reference of a policy whose facts are all known.

    Raises:
        InputError: The policy cannot be traced, or lacks what the options ask of it.
    """
    policy, head, around = outline.policy, outline.head, outline.around
    request, inputs = outline.options.request, PolicyInputs()
    traced, stages = _trace(policy, inputs, around, request.sample)
    if request.train and policy.is_bare:
        head = with_inner_choices(head, traced.output)
    output = head.read(traced.output, request.outputs)
    action, later_stages = _final_action(policy, head, output, inputs, request.sample)
    _check_request(request, output, inputs)
    action_space = around.action_space(head.space)
    action, last_stages = around.action(action, head.space, inputs)
    heads = training_heads(request.train, policy, head, traced, inputs) if request.train else None

    outputs = inputs.next_state | {x: action[x.path] for x in specs_of(action_space, "action", Role.ACTION)}
    outputs |= _extra_outputs(output.extras, taken=[*inputs.by_spec, *outputs])
    signature = Signature(tuple(inputs.by_spec), tuple(outputs)).renamed(request.rename)
    scores = _scores(signature, output) if around.keeps_choices else {}
    ends = [*zip(signature.outputs, outputs.values(), strict=True), *scores.values()]
    whole = _finished_graph(inputs, signature, ends, heads)
    check_exportable(whole, has_noise_inputs=request.sample)
    graph, fixed_batch = first_outputs(whole, len(ends)) if heads else whole, None
    if traced.one_row_only:
        graph, fixed_batch = _for_any_batch(graph)

    manifest = Manifest(
        policy.provenance,
        signature,
        around.observation_space,
        action_space,
        built_in=(*stages, *later_stages, *last_stages),
        controller=around.controller,
        wrappers=around.wrappers,
        facts=outline.options.facts.known(),
        findings=tuple(dict.fromkeys(_findings(outline, traced, fixed_batch))),
        constant_outputs=dict(head.constants),
        metadata=dict(policy.metadata),
    )
    for stage in manifest.built_in:
        _log.debug("Built in %s: %s", stage.name, stage.detail)
    return Captured(
        graph,
        manifest,
        replace(around.original(_original(outline, signature), signature), offsets=large_offsets(graph)),
        fixed_batch,
        {action: spec for action, (spec, _) in scores.items()},
        _training_graph(whole, heads, manifest, policy, traced.one_row_only) if heads else None,
    )


def _trace(
    policy: LoadedPolicy, inputs: PolicyInputs, around: Surroundings, sample: bool
) -> tuple[TracedStep, list[Stage]]:
    """Build everything from the inputs to the network's own action."""
    preprocessing = policy.preprocessing
    space = preprocessing.space
    observation, stages = around.observation(inputs)
    for step in preprocessing.steps:
        state, carry = inputs.state(step.initial_state(space))
        space = step.output_space(space)
        observation, next_state = step.build(observation, state)
        carry(next_state)

    state, carry = inputs.state(policy.initial_state)
    given = StepInput(
        spaces.nest(space, observation),
        state,
        started=inputs.started() if policy.reads_started else None,
        action_mask=inputs.action_mask(policy.action_mask) if policy.action_mask else None,
        sample=sample,
        **{role.value: inputs.scalar(role) for role in policy.scalars},
    )
    example = replace(
        trees.map_arrays(lambda x: np.ones((1, *x.shape), x.dtype), given),
        observation=preprocessing.network_row(),
        state={name: start[np.newaxis] for name, start in policy.initial_state.items()},
    )
    noise = inputs if sample else None
    traced = policy.network.trace(given, example, noise)
    carry(traced.output.next_state)

    stages += [*(step.stage for step in preprocessing.steps), *policy.stages]
    if traced.output.action is None:
        output, choice = choose(traced.output, noise)
        return replace(traced, output=output), stages + choice
    return traced, stages


def _final_action(
    policy: LoadedPolicy, head: ActionHead, output: StepOutput, inputs: PolicyInputs, sample: bool
) -> tuple[dict[KeyPath, Tensor], list[Stage]]:
    """Build everything from the network's own action to the one that the environment takes."""
    action, stages = dict(output.action), []
    if not policy.is_bare:
        action = {path: action[path].reshape(leaf.shape) for path, leaf in spaces.leaves(head.space).items()}
    if sample and policy.exploration_rate is not None:
        allowed = output.allowed if policy.action_mask or policy.observation_masks else None
        action[()] = explore(output, action[()], policy.exploration_rate, inputs, allowed)
        stages.append(Stage("sample", f"epsilon-greedy, with epsilon {policy.exploration_rate:g}"))
    for step in (*policy.action_steps, *head.steps):
        action = {path: step.build(x, path) for path, x in action.items()}
        stages.append(step.stage)
    return action, stages


def _check_request(request: Request, output: StepOutput, inputs: PolicyInputs) -> None:
    if missing := [name for name in request.outputs if (name,) not in output.extras]:
        raise InputError(
            f"This policy has no {', '.join(missing)} to output. Leave that out of --outputs: Q-learning "
            "policies have q_values, discrete stochastic ones logits, stochastic ones log_prob, and "
            "on-policy actor-critics value."
        )
    if request.sample and not any(spec.noise for spec in inputs.by_spec):
        raise InputError(
            "This policy is deterministic: it has no distribution to draw from. Leave out --sample."
        )


def _extra_outputs(extras: Mapping[KeyPath, Tensor], taken: Iterable[TensorSpec]) -> dict[TensorSpec, Tensor]:
    rank: dict[KeyPath, int] = {(name,): position for position, name in enumerate(STANDARD_EXTRAS)}
    paths = sorted(extras, key=lambda path: rank.get(path, len(rank)))
    names = identifiers(
        ("_".join(map(str, path if isinstance(path[0], str) else ("output", *path))) for path in paths),
        [EPISODE_START, *(x.name for x in taken)],
    )
    return {
        TensorSpec(name, Role.EXTRA, spaces.contract_dtype(x.dtype), x.shape, path): x
        for name, path, x in zip(names, paths, map(extras.__getitem__, paths), strict=True)
    }


def _scores(signature: Signature, output: StepOutput) -> dict[str, tuple[TensorSpec, Tensor]]:
    """Give each discrete action's scores an output, which only verification uses."""
    found, choices = {}, output.choices()
    for action in signature.having(Role.ACTION):
        if action.path in choices:
            scores = scores_of(choices[action.path], output.allowed)
            shape, path = (*action.shape, scores.shape[-1]), ("scores", *action.path)
            found[action.name] = (
                TensorSpec(f"scores of {action.name}", Role.EXTRA, "float32", shape, path),
                scores,
            )
    return found


def _finished_graph(
    inputs: PolicyInputs,
    signature: Signature,
    ends: list[tuple[TensorSpec, Tensor]],
    heads: TrainingHeads | None,
) -> ir.Model:
    outputs = {spec.name: x.astype(spec.dtype).reshape(spec.shape) for spec, x in ends}
    outputs |= {f"head {index}": x for index, x in enumerate(heads.tensors.values() if heads else ())}
    named = dict(zip((spec.name for spec in signature.inputs), inputs.by_spec.values(), strict=True))
    return tidy(inputs.builder.build(named, outputs), heads.parameters if heads else ())


def _for_any_batch(graph: ir.Model) -> tuple[ir.Model, int | None]:
    from policyport.graph.free_batch import free_batch, pin_batch

    if freed := free_batch(graph):
        return freed, None
    pin_batch(graph, 1)
    return graph, 1


def _findings(outline: Outline, traced: TracedStep, fixed_batch: int | None) -> Iterator[Finding]:
    preprocessing = outline.policy.preprocessing
    yield from outline.around.findings
    for step in preprocessing.steps:
        yield from step.findings
    yield from (*preprocessing.findings, *outline.policy.findings, *traced.findings)
    if fixed_batch:
        yield note(
            "batch-fixed", "The batch is fixed at 1, as the network is written. `predict` runs row by row."
        )


def _original(outline: Outline, signature: Signature) -> Original:
    policy = outline.policy
    first, statistics = next(iter(policy.preprocessing.steps), None), dict(policy.statistics)
    if isinstance(first, Normalize):
        statistics.update(first.statistics.items())
    names: dict[KeyPath | Role, str] = {
        x.path if x.role is Role.OBSERVATION else x.role: x.name for x in signature.step_inputs
    }
    return Original(
        outline.reference,
        {names[key]: found for key, found in statistics.items() if key in names},
        {names[path]: row for path, row in policy.preprocessing.example.items() if path in names},
        policy.episode_length,
        witness=policy.witness or (Witness.OWN if policy.is_bare else Witness.FRAMEWORK),
        more_witnesses=[f"{Witness.RECORDING.value} of the run's own {name}" for name in policy.recordings],
    )


def _training_graph(
    graph: ir.Model, heads: TrainingHeads, manifest: Manifest, policy: LoadedPolicy, one_row_only: bool
) -> TrainingGraph:
    names = [str(value.name) for value in graph.graph.outputs][-len(heads.tensors) :]
    return TrainingGraph(
        graph,
        [name for name in heads.parameters if name in graph.graph.initializers],
        dict(zip(heads.tensors, names, strict=True)),
        one_row_only,
        heads.original.library if heads.original else "",
        autodiff_of(heads.original, manifest, policy.preprocessing) if heads.original else None,
        heads.findings,
    )
