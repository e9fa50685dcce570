"""An exported policy, ready to act."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.infinity import InfinityLimits, read_limits
from policyport.contract.manifest import REPORT_FILE, Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import nest
from policyport.contract.trace import Arrays
from policyport.contract.values import require_finite
from policyport.files.reading import PathLike, as_path
from policyport.runtime.hardware import Hardware, ProviderShare, share_of
from policyport.runtime.inputs import InputReader
from policyport.runtime.noise import draw_noise, neutral_noise
from policyport.runtime.runners import Runner, Shortcut, open_policy

State = dict[str, np.ndarray]


class Policy:
    """Takes observations as the environment returns them, and gives actions that it accepts.

    Get one from `policyport.load`. `act` and `step` keep one episode's state; `predict` keeps none.
    """

    def __init__(
        self,
        manifest: Manifest,
        runner: Runner,
        seed: int | None = None,
        infinity: InfinityLimits | None = None,
    ) -> None:
        require_policy(manifest)
        self._manifest, self._runner, self._infinity = manifest, runner, infinity
        self._reader = InputReader(manifest)
        signature = manifest.signature
        self._actions, self._noise = signature.having(Role.ACTION), signature.having(Role.NOISE)
        self._finite_outputs = signature.having(Role.NEXT_STATE, Role.ACTION)
        self._state_names = [(before.name, after.name) for before, after in signature.state_pairs]
        self._rng = np.random.default_rng(seed) if self._noise else None
        self._target_return: float | None = None
        self._shortcut: Shortcut | None = runner.shortcut() if hasattr(runner, "shortcut") else None
        self.reset()

    @property
    def manifest(self) -> dict[str, Any]:
        """Return the contents of policy.json."""
        return self._manifest.to_json()

    @property
    def provider_share(self) -> ProviderShare | None:
        """Say how much of the graph the provider took, if the policy was loaded with one."""
        return share_of(self._runner)

    def reset(self, *, target_return: float | None = None) -> None:
        """Start an episode. A return-conditioned policy aims for `target_return` from now on."""
        self._remember(self._manifest.signature.initial_state(1))
        self._first_step = True
        if target_return is not None:
            self._target_return = target_return

    def act(self, obs: Any, *, action_mask: ArrayLike | None = None, reward: float | None = None) -> Any:
        """Take one step of the episode.

        Args:
            obs: One observation, as the environment returns it.
            action_mask: True for each allowed action, for a policy that takes a separate mask.
            reward: The previous step's, for a policy that uses it.

        Returns:
            The action, ready for `env.step`.

        Raises:
            InputError: An input is missing or impossible, such as NaN, or the action or the next state
                would not be finite. The state stays as it was.
        """
        if self._shortcut is not None and action_mask is None:
            action = self._shortcut.act(obs)
            if action is not None:
                return action
        return self._action(self._advance(obs, action_mask, reward), 0)

    def step(
        self, obs: Any, *, action_mask: ArrayLike | None = None, reward: float | None = None
    ) -> dict[str, Any]:
        """Take one step as `act` does, but return a dict of `action` and every extra output."""
        outputs = self._advance(obs, action_mask, reward)
        extras = {spec.name: outputs[spec.name][0] for spec in self._manifest.signature.having(Role.EXTRA)}
        return {"action": self._action(outputs, 0), **extras, **self._manifest.constant_outputs}

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        *,
        action_mask: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        reward: ArrayLike | None = None,
        target_return: ArrayLike | None = None,
    ) -> tuple[Any, State | None]:
        """Act on a batch, as Stable-Baselines3's `predict` does, which spells the mask `action_masks`.

        `deterministic` matters only for a policy that was exported with `sample`.

        Returns:
            The actions, and the state to pass next time, which is None for a policy without one.

        Raises:
            InputError: As for `act`, or the inputs differ in their number of rows.
        """
        keywords = {
            Role.ACTION_MASK: action_masks if action_mask is None else action_mask,
            Role.REWARD: 0.0 if reward is None and state is None else reward,
            Role.TARGET_RETURN: self._target_return if target_return is None else target_return,
        }
        alone = self._reader.is_one(observation)
        inputs = (self._reader.one if alone else self._reader.many)(observation, keywords)
        rows = len(next(iter(inputs.values())))
        outputs = self._run(inputs | self._reader.state(state, episode_start, rows), rows, deterministic)
        return self._action(outputs, 0 if alone else slice(None)), self._next_state(outputs) or None

    def _advance(self, obs: Any, action_mask: ArrayLike | None, reward: float | None) -> Arrays:
        keywords = {
            Role.ACTION_MASK: action_mask,
            Role.REWARD: 0.0 if reward is None and self._first_step else reward,
            Role.TARGET_RETURN: self._target_return,
        }
        outputs = self._run(self._reader.one(obs, keywords) | self._state, 1, deterministic=False)
        self._remember(self._next_state(outputs))
        self._first_step = False
        return outputs

    def _remember(self, state: State) -> None:
        self._state = state if self._shortcut is None else self._shortcut.state
        if self._shortcut is not None:
            for name, array in state.items():
                self._state[name][...] = array

    def _run(self, inputs: Arrays, rows: int, deterministic: bool) -> Arrays:
        if self._rng is not None:
            noise = self._noise
            inputs |= neutral_noise(noise, rows) if deterministic else draw_noise(noise, rows, self._rng)
        if self._infinity is not None:
            self._infinity.check(inputs)
        outputs = self._runner(inputs)
        require_finite(self._finite_outputs, outputs, self._manifest.may_give_no_action)
        return outputs

    def _action(self, outputs: Mapping[str, np.ndarray], rows: int | slice) -> Any:
        parts = {spec.path: outputs[spec.name][rows] for spec in self._actions}
        return nest(self._manifest.action_space, parts)

    def _next_state(self, outputs: Mapping[str, np.ndarray]) -> State:
        return {before: outputs[after] for before, after in self._state_names}


def require_policy(manifest: Manifest) -> None:
    if manifest.kind != "policy":
        raise InputError(
            "This bundle holds a model, not a policy: it does not map observations to actions. "
            "Run its policy.onnx in onnxruntime, or export again with --task step."
        )


def infinity_limits(bundle: Bundle) -> dict[str, InfinityLimits]:
    """Read each target's limits, if it has any. Without a report of their trial, no infinity is legal."""
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} is not a report", "Export the policy again."):
        if REPORT_FILE in bundle.manifest.files and not bundle.damaged(REPORT_FILE):
            report = bundle.report()
            if "infinity" in report:
                return read_limits(report)
    return dict.fromkeys(bundle.manifest.targets, no_infinity(bundle.manifest))


def no_infinity(manifest: Manifest) -> InfinityLimits:
    observed = manifest.signature.having(Role.OBSERVATION)
    return InfinityLimits.allowing_none([spec.name for spec in observed if spec.dtype == "float32"])


def load(
    path: PathLike,
    target: str = "onnx",
    *,
    seed: int | None = None,
    threads: int = 1,
    provider: str | None = None,
) -> Policy:
    """Load an exported policy. No training framework is needed.

    Args:
        path: A bundle's folder, or a policy.onnx alone.
        target: Which of the bundle's files to run.
        seed: Fixes the noise of a policy that was exported with `sample`.
        threads: How many share one step.
        provider: One of onnxruntime's execution providers, such as "cuda", on which to run the ONNX file.

    Returns:
        The policy, at the start of an episode.

    Raises:
        InputError: The bundle is missing, changed or lacks `target`, or that engine is not installed.
    """
    path, hardware = as_path(path), Hardware(threads, provider)
    if target == "onnx" and path.is_file() and path.suffix != ".json":
        from policyport.runtime.onnx import open_alone

        manifest, runner = open_alone(path, hardware)
        return Policy(manifest, runner, seed, no_infinity(manifest))
    with open_bundle(path) as bundle:
        require_policy(bundle.manifest)
        bundle.require_target(target)
        runner = open_policy(target, bundle.folder, bundle.manifest, hardware)
        return Policy(bundle.manifest, runner, seed, infinity_limits(bundle).get(target))
