"""Assembling the two programs of train/ from a network and an objective."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from policyport.contract.errors import InputError
from policyport.contract.signature import Role
from policyport.contract.spaces import leaves
from policyport.contract.training import Port, Ports, Training, Weight, optimizer_size, scores_name
from policyport.graph import ops
from policyport.graph.differentiate import gradients
from policyport.graph.lower import optimize
from policyport.graph.primitives import FLOAT
from policyport.graph.program import PRODUCTS, Program, Value, constant
from policyport.graph.simplify import simplify
from policyport.learn import adam
from policyport.learn.distributions import Gaussian, distribution_of
from policyport.learn.network import Network, Values
from policyport.learn.objectives import LOSSES, SETTINGS, Inputs

_BATCH, _SMALL_BATCH = 64, 32
_LARGE_OBSERVATION = 4096
Layout = tuple[Weight, ...]


@dataclass(frozen=True)
class TrainingPrograms:
    training: Training
    act: Program
    step: Program
    loss_and_gradient: Program  # from `weights`, `target` and a batch to the `loss` and its flat `gradient`


def build_programs(network: Network, objective: str, checked_against: str) -> TrainingPrograms:
    large = sum(x.size for x in network.observation(1).values()) > _LARGE_OBSERVATION
    rows = _SMALL_BATCH if large else _BATCH
    layout, loss_and_gradient = _loss_and_gradient(network, objective, rows)
    act, step = _act(network, objective, layout), _step(loss_and_gradient, objective)
    choices = None if network.choices is None else network.choices.tolist()
    training = Training(
        objective, rows, SETTINGS[objective], layout, _ports(act), _ports(step), checked_against, choices
    )
    return TrainingPrograms(training, act, step, loss_and_gradient)


def _loss_and_gradient(network: Network, objective: str, rows: int) -> tuple[Layout, Program]:
    weights, target, observation = network.variables(), network.variables(), network.observation(rows)
    added, loss = LOSSES[objective](network, weights, target, observation, SETTINGS[objective])
    loss = simplify(Program({}, {"loss": loss})).outputs["loss"]
    found = zip(weights, gradients(loss, list(weights.values())), strict=True)
    by_name = {name: ops.reshape(x, [-1]) for name, x in found if x is not None}
    if not by_name:
        raise InputError("No parameter of this policy affects its action, so it cannot learn.")
    starts = itertools.accumulate((x.size for x in by_name.values()), initial=0)
    layout = tuple(Weight(name, weights[name].shape, at) for name, at in zip(by_name, starts, strict=False))
    gradient = ops.concat(list(by_name.values()), 0)

    flat = {name: Value(gradient.shape, FLOAT) for name in ("weights", "target")}
    replaced = {
        variables[name]: x
        for variables, vector in zip((weights, target), flat.values(), strict=True)
        for name, x in _parts(network, layout, vector).items()
    }
    outputs = Program({}, {"loss": loss, "gradient": gradient}).call(replaced)
    return layout, Program(_named([*flat.items(), *observation.items(), *added]), outputs)


def _parts(network: Network, layout: Layout, vector: Value) -> Values:
    """Every parameter: a piece of `vector` if it learns, and otherwise the constant that it was."""
    sizes = [math.prod(weight.shape) for weight in layout]
    pieces = zip(layout, ops.split(vector, sizes, 0), strict=True)
    return network.frozen() | {weight.name: ops.reshape(piece, weight.shape) for weight, piece in pieces}


def _step(loss_and_gradient: Program, objective: str) -> Program:
    (_, weights), (_, target), *batch = loss_and_gradient.inputs.items()
    optimizer, rate = Value((optimizer_size(objective, weights.size),), FLOAT), Value((1,), FLOAT)
    lagging = {target: adam.target_weights(weights, optimizer)} if objective == "dqn" else {}
    loss, gradient = loss_and_gradient.call(lagging).values()
    watched = [loss, *(x for _, given in batch for x in _to_watch(given, loss))]
    *state, skipped = adam.update(weights, optimizer, gradient, rate, SETTINGS[objective], watched).items()
    inputs = [("weights", weights), ("optimizer", optimizer), *batch, ("learning_rate", rate)]
    return _program(inputs, [*state, ("loss", loss), skipped])


def _to_watch(given: Value, loss: Value) -> list[Value]:
    """List what must be finite of one input. It may hold infinity, if that is clamped before any layer."""
    if given.dtype != FLOAT:
        return []
    derived, entering = {given}, list[Value]()
    for node in Program({}, {"loss": loss}).nodes:
        if node.op in PRODUCTS:
            entering += [x for x in node.inputs if x in derived and x not in entering]
        elif derived.intersection(node.inputs):
            derived.add(node.output)
    if not entering or given in entering:
        return [given]
    return [*entering, ops.select(ops.absolute(given) > adam.HUGE, 0, given)]  # a clamp may drop a NaN


def _act(network: Network, objective: str, layout: Layout) -> Program:
    weights, observation = Value((layout[-1].span.stop,), FLOAT), network.observation(1)
    # Simplified, so that what the action and the heads both compute is one value.
    found = dict(
        simplify(Program({}, network.outputs(_parts(network, layout, weights), observation))).outputs
    )
    heads, specs = network.heads_of(found), network.manifest.signature.having(Role.ACTION)
    inputs, actions = [("weights", weights), *observation.items()], {x.name: found[x.name] for x in specs}
    scores = {scores_name(objective, x): heads.get(("scores", *x.path)) for x in specs}
    others = [(name, x) for name, x in scores.items() if x is not None]
    if objective == "ppo":
        distribution = distribution_of(heads)
        noise = distribution.new_noise()
        sample = distribution.draw(noise)
        if isinstance(distribution, Gaussian):
            actions = _with_sample_for_mean(actions, distribution.mean, sample)
        elif network.choices is not None:
            actions = {x.name: ops.gather(constant(network.choices.astype(x.dtype)), sample) for x in specs}
        else:
            actions = {x.name: sample + leaves(network.manifest.action_space)[x.path].low for x in specs}
        inputs.append(("noise", noise))
        others += [
            ("sample", sample),
            ("log_prob", distribution.log_prob(sample)),
            ("value", heads["value",]),
        ]
    return _program(inputs, [*actions.items(), *others])


def _with_sample_for_mean(actions: Values, mean: Value, sample: Value) -> Values:
    """A draw reaches the environment by the same squashing, clipping and scaling as the mean."""
    path = Program({}, actions)
    if mean not in actions.values() and not path.readers[mean]:
        raise InputError("--train ppo needs a policy whose deterministic action is the mean of its Gaussian.")
    return path.call({mean: sample})


def _named(values: Inputs) -> Values:
    if taken := [name for name, count in Counter(name for name, _ in values).items() if count > 1]:
        raise InputError(
            f"Training needs the name {taken[0]!r} for itself. Give that tensor another with --rename."
        )
    return dict(values)


def _program(inputs: Inputs, outputs: Inputs) -> Program:
    _named([*inputs, *outputs])
    return optimize(Program(dict(inputs), dict(outputs)))


def _ports(program: Program) -> Ports:
    sides = (program.inputs, program.outputs)
    return Ports(*(tuple(Port(name, x.dtype.name, x.shape) for name, x in side.items()) for side in sides))
