"""The one assembler: observation steps, state, the network, its choice, action steps and extra outputs."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from policyport.capture.choosing import choose, explore, scores_of
from policyport.capture.finishing import finished, states_to_widen
from policyport.capture.inputs import PolicyInputs
from policyport.capture.outline import Outline
from policyport.capture.training import TrainingHeads, autodiff_of, training_heads, with_inner_choices
from policyport.contract import spaces
from policyport.contract.branches import LoopLimit
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest, Stage
from policyport.contract.names import identifiers
from policyport.contract.reference import Original, Witness
from policyport.contract.signature import (
    CHUNK,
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
from policyport.frontends.ways import loop_limit
from policyport.graph.builder import Tensor
from policyport.graph.cost import estimate_work
from policyport.graph.decisions import Decisions
from policyport.graph.offsets import large_offsets
from policyport.graph.tidy import check_exportable, first_outputs, tidy
from policyport.sources.base import LoadedPolicy, Request
from policyport.steps.base import State, Tree
from policyport.steps.chunks import ActionQueue, plan_outputs
from policyport.steps.observations import conformed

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
    choices: np.ndarray | None


@dataclass(frozen=True)
class Captured:
    graph: ir.Model  # its outputs are the signature's, and then `scores`
    manifest: Manifest
    original: Original
    fixed_batch: int | None = None
    scores: Mapping[str, TensorSpec] = field(default_factory=dict)  # by the action that they decide
    training: TrainingGraph | None = None
    decisions: Decisions | None = None


def assemble(outline: Outline, wide_states: Sequence[str] = ()) -> Captured:
    """Build the graph, the manifest and the reference of a policy whose facts are all known.

    Raises:
        InputError: The policy cannot be traced, or lacks what the options ask of it.
    """
    given, policy, options, request = outline, outline.policy, outline.options, outline.options.request
    inputs, limit = PolicyInputs(wide_states), loop_limit(options.facts)
    for role in policy.scalars:
        inputs.add_scalar(role)
    observation, states = inputs.observation(outline.observation_space, policy.observation_masks), []
    for step in outline.steps:
        states.append(inputs.state(step.initial_state(trees.space_of(observation))))
        observation = step.observe(observation, states[-1])
    queue = outline.queue
    queued = next(
        (state for step, state in zip(outline.steps, states, strict=True) if step is queue), State()
    )
    traced, network_stages = _trace_network(outline, observation, inputs, queued, limit)
    if request.train and policy.is_bare:
        outline = replace(outline, head=with_inner_choices(outline.head, traced.output))
    output, action_space = outline.head.read(traced.output, request.outputs), outline.action_space
    action, exploring = _own_action(policy, output, inputs, request.sample)
    for step, state in zip(outline.steps[::-1], states[::-1], strict=True):
        action = step.act(action, state)
    action = conformed(action, action_space, "the environment takes")
    extras, left_out = _with_plan(output.extras, queue, queued, request) if queue else (output.extras, [])
    of_steps = zip(outline.steps, states, strict=True)
    extras = {**extras, **{(name,): state[name] for step, state in of_steps for name in step.extra_outputs}}
    _check_request(request, extras, inputs, explores=policy.exploration_rate is not None)
    heads = training_heads(request.train, outline, traced, inputs) if request.train else None

    outputs = inputs.next_state()
    has_long_state = any(x.dtype == np.int64 for x in outputs.values())
    outputs |= {x: spaces.pick(action, x.path) for x in specs_of(action_space, "action", Role.ACTION)}
    outputs |= _extra_outputs(extras, taken=[*inputs.by_spec, *outputs])
    signature = Signature(tuple(inputs.by_spec), tuple(outputs)).renamed(request.rename)
    scores = _scores(signature, output) if outline.keeps_choices else {}
    results = [*zip(signature.outputs, outputs.values(), strict=True), *scores.values()]
    whole = _finished_graph(inputs, signature, results, heads)
    check_exportable(whole, has_noise_inputs=outline.samples)
    space = outline.observation_space
    if has_long_state and not wide_states and (wide_states := states_to_widen(whole, signature, space)):
        return assemble(given, wide_states)
    one_row_only = traced.one_row_only or any(state.one_row_only for state in states)
    graph = first_outputs(whole, len(results)) if heads else whole
    done = finished(graph, signature, space, one_row_only, limit)
    if heads and done.may_give_no_action:
        raise InputError(
            "--train needs a policy that always gives an action. Bound its loops in its own code."
        )

    stages_in = [stage for step in outline.steps for stage in step.stages_in]
    stages_out = [stage for step in outline.steps[::-1] for stage in step.stages_out]
    manifest = Manifest(
        policy.provenance,
        signature,
        outline.observation_space,
        action_space,
        built_in=(*stages_in, *network_stages, *exploring, *stages_out),
        controller=outline.controller,
        wrappers=tuple(options.wrappers.built_in),
        wrappers_left=tuple(options.wrappers.left),
        facts=options.facts.known(),
        findings=tuple(dict.fromkeys([*_findings(outline, traced, wide_states), *left_out, *done.findings])),
        may_give_no_action=done.may_give_no_action,
        needs_noise=policy.needs_noise,
        steps_per_plan=queue.played if queue else 1,
        work=estimate_work(done.graph),
        constant_outputs=dict(outline.head.constants),
        metadata=dict(policy.metadata),
    )
    for stage in manifest.built_in:
        _log.debug("Built in %s: %s", stage.name, stage.detail)
    is_rewritten = done.graph is not graph
    return Captured(
        done.graph,
        manifest,
        replace(
            _original(outline, signature),
            offsets=large_offsets(done.graph),
            forcing=traced.forcing,
            drawing=traced.drawing,
        ),
        done.fixed_batch,
        {action: spec for action, (spec, _) in scores.items()},
        _training_graph(whole, heads, manifest, outline, one_row_only or is_rewritten) if heads else None,
        done.decisions,
    )


def _trace_network(
    outline: Outline, observation: Tree, inputs: PolicyInputs, queued: State, limit: LoopLimit
) -> tuple[TracedStep, list[Stage]]:
    """Build the network, and choose its action if it leaves that open. `queued` is the state of any queue."""
    policy, sample = outline.policy, outline.samples
    state, noise = inputs.state(policy.initial_state), inputs if sample else None
    given = StepInput(
        observation,
        dict(state),
        started=inputs.started() if policy.reads_started else None,
        action_mask=inputs.action_mask(policy.action_mask) if policy.action_mask else None,
        reward=inputs.scalars.get(Role.REWARD),
        sample=sample,
    )
    example = replace(
        trees.map_arrays(lambda x: np.ones((1, *x.shape), x.dtype), given),
        observation=policy.network_row(),
        state={name: start[np.newaxis] for name, start in policy.initial_state.items()},
    )
    traced = policy.network.trace(given, example, noise, limit)
    following = [traced.output.next_state[name] for name in state]
    if outline.queue:
        following = outline.queue.when_planning(queued, following, list(state.values()))
    state.update(zip(list(state), following, strict=True))
    if traced.output.action is not None:
        return traced, list(policy.stages)
    output, choice = choose(traced.output, noise)
    return replace(traced, output=output), [*policy.stages, *choice]


def _own_action(
    policy: LoadedPolicy, output: StepOutput, inputs: PolicyInputs, sample: bool
) -> tuple[Tree, list[Stage]]:
    """Give the action that leaves the network, after any epsilon-greedy exploration."""
    action = policy.shaped(output.action)
    if not sample or policy.exploration_rate is None:
        return action, []
    allowed = output.allowed if policy.action_mask or policy.observation_masks else None
    stage = Stage("sample", f"epsilon-greedy, with epsilon {policy.exploration_rate:g}")
    return explore(output, action, policy.exploration_rate, inputs, allowed), [stage]


def _with_plan(
    extras: Mapping[KeyPath, Tensor], queue: ActionQueue, queued: State, request: Request
) -> tuple[Mapping[KeyPath, Tensor], list[Finding]]:
    """Give the extra outputs of a policy that plans chunks, and a finding on any that it cannot have."""
    plan = plan_outputs(queued) if CHUNK in request.outputs else {}
    if not (queue.skips_network and extras):
        return {**extras, **plan}, []
    names = ", ".join("_".join(map(str, path)) for path in extras)
    return plan, [
        note("outputs-left-out", f"Most steps do not run the network, so these are left out: {names}.")
    ]


def _check_request(
    request: Request, extras: Collection[KeyPath], inputs: PolicyInputs, explores: bool
) -> None:
    if missing := [name for name in request.outputs if (name,) not in extras]:
        raise InputError(
            f"This policy has no {', '.join(missing)} to output. Leave that out of --outputs: Q-learning "
            "policies have q_values, discrete stochastic ones logits, stochastic ones log_prob, on-policy "
            "actor-critics value, and those that plan several actions at once only chunk."
        )
    if request.sample and not explores and not any(spec.noise for spec in inputs.by_spec):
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
    results: list[tuple[TensorSpec, Tensor]],
    heads: TrainingHeads | None,
) -> ir.Model:
    outputs = {spec.name: x.astype(spec.dtype).reshape(spec.shape) for spec, x in results}
    outputs |= {f"head {index}": x for index, x in enumerate(heads.tensors.values() if heads else ())}
    named = dict(zip((spec.name for spec in signature.inputs), inputs.by_spec.values(), strict=True))
    return tidy(inputs.builder.build(named, outputs), heads.parameters if heads else ())


def _findings(outline: Outline, traced: TracedStep, wide_states: Sequence[str]) -> Iterator[Finding]:
    options = outline.options
    yield from options.wrappers.findings_for(outline.observation_space)
    if options.controller and outline.controller:
        yield from options.controller.findings_for(outline.controller)
    for step in outline.steps:
        yield from step.findings
    yield from (*outline.policy.preprocessing.findings, *outline.policy.findings, *traced.findings)
    for name in wide_states:
        yield note("wide-state", f"{name} can outgrow 32 bits, so {name}_high holds the upper ones.")


def _original(outline: Outline, signature: Signature) -> Original:
    policy = outline.policy
    statistics, example = dict(policy.statistics), policy.preprocessing.example
    if (
        outline.controller or outline.options.wrappers.observation_space
    ):  # the source knows other observations
        statistics, example = {key: x for key, x in statistics.items() if isinstance(key, Role)}, {}
    if first := next((step for step in outline.steps if step.stages_in), None):
        statistics.update(first.usual_observations.items())
    names: dict[KeyPath | Role, str] = {
        x.path if x.role is Role.OBSERVATION else x.role: x.name for x in signature.step_inputs
    }
    witness = policy.witness or (Witness.OWN if policy.is_bare else Witness.FRAMEWORK)
    others = [f"{Witness.RECORDING.value} of the run's own {name}" for name in policy.recordings]
    if outline.controller and witness is not Witness.READING:
        others.insert(0, Witness.READING.value)
    return Original(
        outline.reference,
        {names[key]: found for key, found in statistics.items() if key in names},
        {names[path]: row for path, row in example.items() if path in names},
        max((step.episode_length for step in outline.steps), default=0),
        witness=witness,
        more_witnesses=others,
        rounds_observations=policy.rounds_observations and not outline.added_steps,
    )


def _training_graph(
    graph: ir.Model, heads: TrainingHeads, manifest: Manifest, outline: Outline, one_row_only: bool
) -> TrainingGraph:
    names = [str(value.name) for value in graph.graph.outputs][-len(heads.tensors) :]
    return TrainingGraph(
        graph,
        [name for name in heads.parameters if name in graph.graph.initializers],
        dict(zip(heads.tensors, names, strict=True)),
        one_row_only,
        heads.original.library if heads.original else "",
        autodiff_of(heads.original, manifest, outline, heads.choices) if heads.original else None,
        heads.findings,
        heads.choices,
    )
