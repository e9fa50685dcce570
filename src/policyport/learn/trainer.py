"""A bundle's training programs, ready to call."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from policyport.bundle.reading import Bundle, open_bundle, read_weights
from policyport.contract.errors import InputError
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, leaves, nest
from policyport.contract.trace import Arrays
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER, Port, noise_of, training_of
from policyport.contract.values import require_finite
from policyport.files.reading import PathLike
from policyport.runtime.inputs import InputReader
from policyport.runtime.noise import draw_noise
from policyport.runtime.policy import infinity_limits
from policyport.runtime.runners import Runner, open_program


class Engine:
    """The two programs in one target. They take arrays of exactly their types and shapes."""

    def __init__(self, bundle: Bundle, target: str) -> None:
        self.manifest, self.training = bundle.manifest, training_of(bundle.manifest, bundle.folder)
        bundle.require_target(target)
        bundle.check(TRAIN_FOLDER)
        self.weights = read_weights(bundle.folder, self.training)
        self._act = open_program(target, bundle.folder / TRAIN_FOLDER, ACT)
        self._infinity = infinity_limits(bundle).get(target)
        self.step: Runner = open_program(target, bundle.folder / TRAIN_FOLDER, STEP)
        self.noise = noise_of(self.training)
        self.no_noise = {spec.name: spec.zeros(1) for spec in self.noise}
        self._actions = self.manifest.signature.having(Role.ACTION)

    def act(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        if self._infinity:
            self._infinity.check(inputs)
        return self._act(inputs)

    def new_optimizer(self) -> np.ndarray:
        return np.zeros(self.training.step.inputs[1].shape, np.float32)

    def action(self, outputs: Arrays) -> Any:
        """The act program's action, as the environment takes it."""
        return nest(self.manifest.action_space, {spec.path: outputs[spec.name][0] for spec in self._actions})


class Trainer:
    """Acts and learns with the weights that it is given. It keeps no state: get one from `load_trainer`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._training = engine, engine.training
        self._reader = InputReader(engine.manifest)
        signature, spaces = engine.manifest.signature, leaves(engine.manifest.action_space)
        self._actions = [spec.name for spec in signature.having(Role.ACTION)]
        choices = {spec.name: spaces[spec.path] for spec in signature.having(Role.ACTION)}
        self._ranges = {name: (x.low, x.high) for name, x in choices.items() if not isinstance(x, Box)}
        if engine.noise and engine.noise[0].noise == "uniform":  # PPO's step takes the choice, counted from 0
            table = self._training.choices
            highest = np.array(len(table) - 1) if table else next(x.high - x.low for x in choices.values())
            self._ranges = {"sample": (np.zeros_like(highest), highest)}

    @property
    def description(self) -> dict[str, Any]:
        """`training` in policy.json: the objective, the batch size, each tensor, and the weights' layout."""
        return self._training.to_json()

    def initial(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bundle's weights, and the state of an optimiser that has taken no step."""
        return self._engine.weights.copy(), self._engine.new_optimizer()

    def act(
        self,
        weights: ArrayLike,
        obs: Any,
        *,
        action_mask: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
    ) -> dict[str, Any]:
        """Return `action` for one observation, with `q_values` or PPO's `sample`, `log_prob` and `value`.

        A PPO policy draws its action with `rng`, and acts deterministically without one.
        Raises InputError for weights or an observation that do not fit.
        """
        noise = self._engine.no_noise if rng is None else draw_noise(self._engine.noise, 1, rng)
        seen = self._reader.one(obs, {Role.ACTION_MASK: action_mask})
        outputs = self._engine.act({"weights": _as(self._training.act.inputs[0], weights), **seen, **noise})
        require_finite(self._engine.manifest.signature.having(Role.ACTION), outputs)
        others = {name: array[0] for name, array in outputs.items() if name not in self._actions}
        return {"action": self._engine.action(outputs), **others}

    def train(
        self, weights: ArrayLike, optimizer: ArrayLike, batch: Mapping[str, ArrayLike], learning_rate: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Learn from `batch`. Return the next weights, the optimiser's next state, and the loss before.

        If the loss or its gradient is not finite, both come back unchanged, with a warning and a loss of NaN.
        Raises InputError for an array that is missing or has another shape than `description` gives.
        """
        names = [port.name for port in self._training.batch_ports]
        if not isinstance(batch, Mapping) or batch.keys() != set(names):
            given = ", ".join(map(str, batch)) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise InputError(f"A batch is a dict of {', '.join(names)}, but this one is of {given}.")
        values = [weights, optimizer, *(batch[name] for name in names), [learning_rate]]
        feeds = {port.name: _as(port, x) for port, x in zip(self._training.step.inputs, values, strict=True)}
        for name, (low, high) in self._ranges.items():
            if ((feeds[name] < low) | (feeds[name] > high)).any():
                raise InputError(
                    f"{name} holds a choice that the action space lacks. Pass it as act gave it."
                )
        outputs = self._engine.step(feeds)
        loss = math.nan if outputs["skipped"][0] else float(outputs["loss"][0])
        if math.isnan(loss):
            message = "The batch, its loss or its gradient is not finite, so the step was skipped."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outputs["next_weights"], outputs["next_optimizer"], loss


def _as(port: Port, value: Any) -> np.ndarray:
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{port.name} is not a regular array of numbers: {error}") from error
    if given.shape != port.shape or given.dtype.kind not in "fiub":
        raise InputError(
            f"{port.name} must hold numbers of shape {port.shape}, but is {given.dtype}{list(given.shape)}. "
            "Every shape is fixed at export: `description` lists them."
        )
    if given.dtype == port.dtype:
        return np.ascontiguousarray(given)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = given.astype(port.dtype, order="C")
    if port.dtype != "float32" and (converted != given).any():
        raise InputError(
            f"{port.name} is {port.dtype} and takes whole numbers in its range. Pass it unscaled."
        )
    return converted


def load_trainer(path: PathLike, target: str = "onnx") -> Trainer:
    """Load the training step of the bundle at `path`, in the engine of `target`, and return its Trainer.

    Raises InputError if the bundle was not exported with `train`, was changed, or lacks that target.
    """
    with open_bundle(path) as bundle:
        return Trainer(Engine(bundle, target))
