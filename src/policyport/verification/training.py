"""Checking the programs in train/ against gradients that the original's framework computed.

Only the framework's losses and gradients are stored. Adam is repeated here in float64, and each step starts
from that exact state, so one step's rounding never reaches the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from policyport.contract.errors import as_input_error
from policyport.contract.signature import Role
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.contract.training import FORBIDDEN, Training, observed, optimizer_size
from policyport.files.arrays import read_arrays, write_arrays
from policyport.runtime.runners import Runner
from policyport.verification.compare import relative_error
from policyport.verification.judge import Judge, show
from policyport.verification.report import Check, Mismatch

STEPS = 4
_RATE = np.array([1e-3], np.float32)
_SLACK = 10  # a gradient magnifies the rounding of the forward pass, which gets the tolerance itself
_KINK = 0.02  # how far a gradient may move when rounding puts one value on the other side of a ReLU or a tie
_SMALLEST_SHARE = 0.01  # a parameter's error counts against at least this share of the whole gradient
_FAR = 1e30  # beyond any clamp, yet finite
_MOST_ACTED = 256


@dataclass(frozen=True)
class State:
    weights: np.ndarray
    optimizer: np.ndarray

    @staticmethod
    def first(training: Training, weights: np.ndarray) -> State:
        """Make the first state. Its target network differs from the weights, so that a mix-up shows."""
        optimizer = np.zeros(optimizer_size(training.objective, training.size), np.float32)
        lag = optimizer[2 * training.size : -2]
        lag[:] = -0.1 * weights[: len(lag)]
        return State(weights, optimizer)

    @property
    def target(self) -> np.ndarray:
        lag = self.optimizer[2 * len(self.weights) : -2]
        return self.weights + lag if len(lag) else self.weights

    def moments(self) -> np.ndarray:
        return self.optimizer[: 2 * len(self.weights)].astype(float).reshape(2, -1)

    def after(self, gradient: np.ndarray, settings: Mapping[str, float]) -> State:
        gradient = gradient.astype(float)
        gradient *= min(1, settings["max_gradient_norm"] / (float(np.linalg.norm(gradient)) + 1e-6))
        betas = np.array([[settings["beta1"]], [settings["beta2"]]])
        return self.moved_by(betas * self.moments() + (1 - betas) * [gradient, gradient**2], settings)

    def moved_by(self, moments: np.ndarray, settings: Mapping[str, float]) -> State:
        betas = np.array([settings["beta1"], settings["beta2"]])
        corrections = betas * self.optimizer[-2:] + 1 - betas
        mean, square = moments / corrections[:, np.newaxis]
        change = _RATE * mean / (np.sqrt(np.abs(square)) + settings["epsilon"])
        lag = self.optimizer[moments.size : -2]
        lag = (lag + change[: len(lag)]) * (1 - settings.get("target_rate", 0))
        optimizer = np.concatenate([*moments, lag, corrections])
        return State((self.weights - change).astype(np.float32), optimizer.astype(np.float32))


@dataclass(frozen=True)
class TrainingChecks:
    """The contents of train/checks.npz. Its weights are those at export, whatever was learned since."""

    weights: np.ndarray
    batches: Arrays  # each with the step first
    losses: np.ndarray
    gradients: np.ndarray
    acted: Arrays  # inputs and float outputs of the act program, each with the call first

    def save(self, path: Path) -> None:
        named = {"weights": self.weights, "loss": self.losses, "gradient": self.gradients}
        named |= {f"batch/{name}": array for name, array in self.batches.items()}
        named |= {f"act/{name}": array for name, array in self.acted.items()}
        write_arrays(path, named)

    @staticmethod
    def load(path: Path, training: Training) -> TrainingChecks:
        arrays, size = read_arrays(path), training.size
        acting = [*training.act.inputs[1:], *(x for x in training.act.outputs if x.dtype == "float32")]
        with as_input_error(f"{path} does not fit the training step", "Export the policy again."):
            return TrainingChecks(
                arrays["weights"].reshape(size),
                {x.name: arrays[f"batch/{x.name}"].reshape(STEPS, *x.shape) for x in training.batch_ports},
                arrays["loss"].reshape(STEPS),
                arrays["gradient"].reshape(STEPS, size),
                {x.name: arrays[f"act/{x.name}"].reshape(-1, *x.shape) for x in acting},
            )

    def feeds(self, step: int, state: State) -> Arrays:
        batch = {name: array[step] for name, array in self.batches.items()}
        return {"weights": state.weights, "optimizer": state.optimizer, **batch, "learning_rate": _RATE}


def check_step(
    target: str, step: Runner, training: Training, checks: TrainingChecks, tolerance: float
) -> Check:
    """Check the step program. Kinks may put half of the steps a little off, but a wrong rule spoils all."""
    state, worst = State.first(training, checks.weights), []
    for index, (loss, gradient) in enumerate(zip(checks.losses, checks.gradients, strict=True)):
        expected = state.after(gradient, training.settings)
        found = _differences(training, state, expected, loss, step(checks.feeds(index, state)))
        worst.append(max(found, key=lambda difference: difference[0]))
        state = expected
    errors = np.array([difference[0] for difference in worst])
    off = errors > _SLACK * tolerance
    wrong = off if off.sum() > STEPS // 2 else off & (errors > _KINK)
    check = Check(target, "training step", STEPS, float(errors[~off | wrong].max()), int(wrong.sum()))
    if not wrong.any():
        return replace(check, near_ties=int(off.sum()), mismatch=_unskipped(step, training, checks))
    _, name, wanted, got = worst[first := int(wrong.argmax())]
    cause = (
        f"the training step differs from {training.checked_against}. A detach() or a custom backward pass "
        "in the network does that, since no exported graph holds one."
    )
    return replace(check, mismatch=Mismatch(first, name, show(wanted), show(got), cause))


def _differences(
    training: Training, before: State, expected: State, loss: np.ndarray, outputs: Arrays
) -> Iterator[tuple[float, str, np.ndarray, np.ndarray]]:
    """Yield each error as a share of its scale, with what it is in and the expected and actual values."""

    def measured(name: str, wanted: np.ndarray, got: np.ndarray, error: float) -> tuple:
        return error if np.isfinite(error) else np.inf, name, wanted, got

    actual = State(outputs["next_weights"], outputs["next_optimizer"])
    yield measured("skipped", np.zeros(1, int), outputs["skipped"], float(outputs["skipped"][0]))
    yield measured("the loss", loss, outputs["loss"], abs(outputs["loss"][0] - loss) / max(abs(loss), 1))
    for kind, wanted, got in zip(("", "squared "), expected.moments(), actual.moments(), strict=True):
        least = max(_SMALLEST_SHARE * float(np.linalg.norm(wanted)), 1e-12)
        for weight in training.layout:
            ours, theirs = got[weight.span], wanted[weight.span]
            error = float(np.linalg.norm(ours - theirs)) / max(float(np.linalg.norm(theirs)), least)
            yield measured(f"the mean {kind}gradient of {weight.name}", theirs, ours, error)
    # Adam magnifies the rounding of a gradient near zero, so the update is held to the engine's own moments.
    follows = before.moved_by(actual.moments(), training.settings)
    for name in ("weights", "optimizer"):
        wanted, got = getattr(follows, name), getattr(actual, name)
        excess = np.abs(got - wanted) - 4 * np.spacing(np.abs(wanted))
        yield measured(f"next_{name}", wanted, got, float(np.maximum(excess, 0).max() / _RATE[0]))


def _unskipped(step: Runner, training: Training, checks: TrainingChecks) -> Mismatch | None:
    """Put a NaN, and then an infinity, into each input of the batch. Only a clamped one may pass."""
    feeds = checks.feeds(0, State.first(training, checks.weights))

    def step_with(name: str, value: float) -> Arrays:
        spoiled = feeds[name].copy()
        spoiled.flat[-1] = value
        return step(feeds | {name: spoiled})

    def is_clamped(name: str, outputs: Arrays) -> bool:
        far = step_with(name, _FAR)
        return not far["skipped"][0] and all(np.allclose(outputs[key], far[key]) for key in far)

    for port in (port for port in training.step.inputs[2:] if port.dtype == "float32"):
        for poison in (np.nan, np.inf):
            outputs = step_with(port.name, poison)
            kept = all(np.array_equal(outputs[f"next_{x}"], feeds[x]) for x in ("weights", "optimizer"))
            is_skipped = kept and outputs["skipped"][0]
            if not (is_skipped or (np.isinf(poison) and is_clamped(port.name, outputs))):
                cause = f"this engine does not notice {poison} in {port.name}."
                return Mismatch(0, "the update", "no update", "applied or unreported", cause)
    return None


def check_act(
    judge: Judge, target: str, act: Runner, training: Training, weights: np.ndarray, trace: Trace
) -> Check:
    """Check that the act program takes the trace's actions, with the bundle's weights and no noise."""
    signature = judge.manifest.signature
    steps = np.unique(np.linspace(0, len(trace) - 1, _MOST_ACTED).astype(int))
    actions = {spec.name: trace.outputs[spec.name] for spec in signature.having(Role.ACTION)}
    rows = {spec.name: trace.inputs[spec.name][steps] for spec in observed(signature)}
    outputs = act_on(act, training, weights, rows)
    return judge.check(target, "training act", replace(trace, outputs=actions).take(steps), outputs, steps)


def act_on(act: Runner, training: Training, weights: np.ndarray, rows: Arrays) -> Arrays:
    """Run the act program on each row. Where `rows` holds no noise, it is zero."""
    zeros = {port.name: np.zeros(port.shape, port.dtype) for port in training.act.inputs}
    count = len(next(iter(rows.values())))
    single_rows = ({name: x[at : at + 1] for name, x in rows.items()} for at in range(count))
    return concatenate([act(zeros | {"weights": weights} | row) for row in single_rows])


def check_act_outputs(
    target: str, act: Runner, training: Training, checks: TrainingChecks, tolerance: float
) -> Check:
    """Check what a learner reads beside the action: scores, draws, their log-probabilities, and values."""
    stored = {name: array[:, 0] for name, array in checks.acted.items()}
    given = {port.name: stored.pop(port.name) for port in training.act.inputs[1:]}
    outputs, worst = act_on(act, training, checks.weights, given), 0.0
    check = Check(target, "training readings", len(next(iter(given.values()))))
    for name, wanted in stored.items():
        # A forbidden choice's score must not set the scale.
        theirs, ours = (np.where(x <= FORBIDDEN / 2, 1, x) for x in (wanted, outputs[name]))
        errors = relative_error(theirs, ours)
        worst, row = max(worst, float(errors.max())), int(errors.argmax())
        if worst > _SLACK * tolerance:
            cause = "this engine computes the act program wrongly."
            mismatch = Mismatch(row, name, show(wanted[row]), show(outputs[name][row]), cause)
            return replace(check, max_error=worst, differing=1, mismatch=mismatch)
    return replace(check, max_error=worst)
