"""Making up batches that reach every branch of a loss, and asking the original for their gradients."""

from collections.abc import Callable

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import leaves
from policyport.contract.trace import Arrays, Trace
from policyport.contract.training import (
    FORBIDDEN,
    Autodiff,
    Training,
    action_of,
    action_unit,
    noise_of,
    observed,
    scores_name,
)
from policyport.graph.primitives import PRIMITIVES
from policyport.graph.program import Program
from policyport.learn.programs import TrainingPrograms
from policyport.runtime.noise import draw_noise
from policyport.verification.training import STEPS, State, TrainingChecks, act_on

NUMERICAL = "central differences in float64, as the source has no autodiff"
_REALISTIC_STEPS = 120  # a trace starts with rollouts or ordinary probes, and ends with extreme ones
_ACTED = 8
_NUDGE = 1e-7


def make_checks(
    programs: TrainingPrograms,
    manifest: Manifest,
    weights: np.ndarray,
    trace: Trace,
    autodiff: Autodiff | None,
) -> TrainingChecks:
    training, rng = programs.training, np.random.default_rng(0)
    state, batches, answers = State.first(training, weights), [], []
    # The training step may skip a batch that holds infinity, and such a batch would check nothing.
    realistic = np.flatnonzero(trace.is_finite())[:_REALISTIC_STEPS]

    def some_rows(count: int) -> Arrays:
        steps = realistic[rng.integers(len(realistic), size=count)]
        return {spec.name: trace.inputs[spec.name][steps] for spec in observed(manifest.signature)}

    def acted_on(rows: Arrays) -> Arrays:
        noise = draw_noise(noise_of(training), len(next(iter(rows.values()))), rng)
        return noise | act_on(programs.act.run, training, state.weights, rows | noise)

    shown = some_rows(_ACTED)
    acted = {name: x for name, x in acted_on(shown).items() if x.dtype == np.float32} | shown
    for _ in range(STEPS):
        rows = some_rows(training.batch)
        made = rows | {f"next_{name}": x for name, x in some_rows(training.batch).items()}
        made |= _MAKERS[training.objective](training, manifest, acted_on(rows), rng)
        batches.append({port.name: made[port.name].astype(port.dtype) for port in training.batch_ports})
        if autodiff is None:
            answers.append(_numerically(programs, state, batches[-1], rng))
        else:
            online, target = training.split(state.weights), training.split(state.target)
            loss, by_name = autodiff(online, target, batches[-1], training.settings)
            answers.append((loss, training.join(by_name)))
        if not all(np.isfinite(x).all() for x in answers[-1]):
            raise InputError(
                "The original's own loss or gradient is NaN or infinite, so it cannot be trained."
            )
        state = state.after(answers[-1][1], training.settings)
    losses, gradients = (np.array(column, np.float32) for column in zip(*answers, strict=True))
    stacked = {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}
    return TrainingChecks(
        weights, stacked, losses, gradients, {name: x[:, np.newaxis] for name, x in acted.items()}
    )


def _any_actions(training: Training, manifest: Manifest, acted: Arrays, rng: np.random.Generator) -> Arrays:
    """Allowed choices, and continuous actions some way from the policy's own."""
    actions, spaces = {}, leaves(manifest.action_space)
    for spec in manifest.signature.having(Role.ACTION):
        leaf, scores = spaces[spec.path], acted.get(scores_name(training.objective, spec))
        if scores is None:
            moved = acted[spec.name] + action_unit(leaf) * rng.standard_normal(acted[spec.name].shape)
            actions[spec.name] = np.clip(moved, leaf.low, leaf.high)
        else:
            choice = (rng.random(scores.shape) + (scores > FORBIDDEN / 2)).argmax(-1)
            actions[spec.name] = action_of(choice, leaf, training.choices)
    return actions


def _transitions(training: Training, manifest: Manifest, acted: Arrays, rng: np.random.Generator) -> Arrays:
    """Errors on both sides of the Huber loss's bend, and some episodes that end."""
    (spec,) = manifest.signature.having(Role.ACTION)
    scores = acted[scores_name("dqn", spec)]
    best = scores.reshape(len(scores), -1).max(axis=1)
    discount = 0.99 * (rng.random(len(best)) < 0.7)
    reward = best * (1 - 0.8 * discount) + 1.5 * rng.standard_normal(len(best))
    return _any_actions(training, manifest, acted, rng) | {"reward": reward, "discount": discount}


def _draws(training: Training, manifest: Manifest, acted: Arrays, rng: np.random.Generator) -> Arrays:
    """Ratios on both sides of the clip range, for advantages of both signs."""
    shift, advantage, miss = rng.standard_normal((3, len(acted["value"])))
    log_prob, returns = acted["log_prob"] + 0.3 * shift, acted["value"] + miss
    return {"sample": acted["sample"], "log_prob": log_prob, "advantage": advantage, "returns": returns}


_MAKERS: dict[str, Callable[[Training, Manifest, Arrays, np.random.Generator], Arrays]] = {
    "dqn": _transitions,
    "ppo": _draws,
    "imitation": _any_actions,
}


def _numerically(
    programs: TrainingPrograms, state: State, batch: Arrays, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Our own gradient, once the loss has borne it out along a random direction in each parameter."""
    feeds = {"weights": state.weights, "target": state.target, **batch}
    loss, gradient = _in_float64(programs.loss_and_gradient, feeds).values()
    forward = Program(programs.loss_and_gradient.inputs, {"loss": programs.loss_and_gradient.outputs["loss"]})
    for weight in programs.training.layout:
        nudge = np.zeros(gradient.shape)
        nudge[weight.span] = _NUDGE * rng.standard_normal(nudge[weight.span].shape)
        up, down = (
            _in_float64(forward, feeds | {"weights": state.weights + x})["loss"] for x in (nudge, -nudge)
        )
        scale = _NUDGE * (np.linalg.norm(gradient[weight.span]) + 1e-3 * np.linalg.norm(gradient) + 1e-4)
        if not abs((up[0] - down[0]) / 2 - gradient @ nudge) <= 0.01 * scale:
            raise InputError(
                f"The gradient of {weight.name} is not borne out by central differences, so this graph "
                "cannot be trained soundly. Export from the framework that made it."
            )
    return float(loss[0]), gradient.astype(np.float32)


def _in_float64(program: Program, feeds: Arrays) -> Arrays:
    def widened(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array

    arrays = {x: widened(feeds[name]) for name, x in program.inputs.items()}
    with np.errstate(all="ignore"):
        for node in program.nodes:
            operands = [arrays[x] if x.const is None else x.const for x in node.inputs]
            arrays[node.output] = widened(np.asarray(PRIMITIVES[node.op].evaluate(*operands, **node.attrs)))
    return {name: arrays[x] for name, x in program.outputs.items()}
