"""An environment's transforms as part of a step. Most are traced as they are."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import envs

from policyport.contract.errors import InputError, as_input_error
from policyport.environments.classes import kinds
from policyport.environments.torchrl import Key, as_key, base_of, transforms_of
from policyport.frontends.pytorch.copies import private_copy
from policyport.frontends.pytorch.network import either

# These drive the environment itself, which an export cannot do.
CONTROLLING = {"FrameSkipTransform", "NoopResetEnv", "RandomTruncationTransform", "AutoResetTransform"}
# These change nothing that a policy observes.
_ASIDE = {
    "EndOfLifeTransform",
    "VideoRecorder",
    "TensorDictRecorder",
    "FiniteTensorDictCheck",
    "DeviceCastTransform",
}
# A step has no need of these. A policy that reads what only they write is refused.
_UNTRACED = {
    *("InitTracker", "TensorDictPrimer", "RewardSum", "TrajCounter", "TargetReturn", "DoubleToFloat"),
    *("SelectTransform", "ActionMask"),
}


class _Specs(envs.EnvBase):
    """Has the specs of an environment and nothing else, for transforms that ask their parent."""

    def __init__(self, env: Any) -> None:
        super().__init__(device=env.device and "cpu")
        for part in ("observation", "action", "state", "reward", "done"):
            setattr(self, f"full_{part}_spec", getattr(env, f"full_{part}_spec").clone().cpu())

    def _reset(self, *arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError("it drives the environment")

    _step = _set_seed = _reset


def private_env(env: Any) -> Any:
    """Give copies of the transforms, with their statistics frozen, on a stand-in for the environment."""
    private = envs.TransformedEnv(_Specs(base_of(env)), envs.Compose()).eval()
    for transform in (x for x in transforms_of(env) if not kinds(x) & (CONTROLLING | _ASIDE)):
        with _blaming(transform):
            if hasattr(transform, "frozen_copy"):
                transform = transform.frozen_copy()
            private.append_transform(private_copy(transform.clone()))
            private.fake_tensordict()  # from which it learns its keys and bounds
    return private


def _blaming(transform: Any) -> Any:
    fix = "Initialise it or load its statistics. Else pass the environment without it, and apply it yourself."
    return as_input_error(f"The transform {type(transform).__name__} cannot be built in", fix)


class Transforms(torch.nn.Module):
    def __init__(self, env: Any, reads: list[Key]) -> None:
        super().__init__()
        self.steps, self.initial_state = torch.nn.ModuleList(), dict[str, torch.Tensor]()
        for transform in transforms_of(env):
            with _blaming(transform):
                self.steps.extend(self._traceable(transform, reads, env))

    def _traceable(self, transform: Any, reads: list[Key], env: Any) -> Iterator[Any]:
        kind, spec = type(transform).__name__, transform.parent.full_observation_spec
        pairs = zip(transform.in_keys or (), transform.out_keys or (), strict=False)
        observed = [(key, to) for key, to in pairs if key in spec.keys(True)]
        if kind in ("VecNorm", "VecNormV2"):
            for key, to in observed:
                scale = transform.scale[key].clamp_min(transform.eps)
                if not scale.isfinite().all():
                    raise ValueError("it has seen no observation")
                yield envs.ObservationNorm(transform.loc[key], scale, [key], [to], standard_normal=True)
        elif kind == "CatFrames":
            for key, to in observed:
                name = "_".join(("frames", *as_key(to), *[str(len(self.steps))] * bool(self.initial_state)))
                self.initial_state[name] = torch.cat([spec[key].zero().float()] * transform.N, transform.dim)
                yield _Frames(transform, key, to, name)
        elif kind == "StepCounter":
            others = (x for x in transforms_of(env) if x is not transform)
            read = {*reads, *(as_key(key) for x in others for key in x.in_keys or ())}
            for key in read & set(map(as_key, transform.step_count_keys)):
                self.initial_state[key[-1]] = torch.zeros(env.observation_spec[key].shape)
                yield _Count(key)
        elif kind not in _UNTRACED and (observed or transform.in_keys_inv or not transform.in_keys):
            _check_stateless(transform)
            yield transform.clone()

    def observe(self, data: Any, state: dict[str, Any], started: Any) -> Any:
        """Transform a batch of observations, and bring `state` up to date."""
        for step in self.steps:
            data = step(data, state, started) if isinstance(step, (_Frames, _Count)) else _applied(step, data)
        return data

    def act(self, data: Any) -> Any:
        for step in reversed(self.steps):
            data = data if isinstance(step, (_Frames, _Count)) else step._inv_call(data)
        return data


def _applied(transform: Any, data: Any) -> Any:
    transform.set_missing_tolerance(True)  # as at a reset, there is no reward
    return transform._step(data.empty(), data)


def _check_stateless(transform: Any) -> None:
    """An observation must come out the same at a reset, after other ones, and without the environment."""
    parent, alone = transform.parent, private_copy(transform.clone())
    first, *others = (parent.full_observation_spec.rand() for _ in range(4))
    expected = transform._reset(TensorDict(), first.clone())
    for data in (*others, first):
        actual = _applied(alone, data.clone().update(parent.full_reward_spec.rand()))
    pairs = ((x.double(), actual[key].double()) for key, x in expected.items(True, True))
    if not all(x.shape == y.shape and x.allclose(y, equal_nan=True) for x, y in pairs):
        raise InputError(
            f"The transform {type(transform).__name__} cannot be built in: it remembers earlier steps, reads "
            "rewards, draws at random, or acts otherwise at a reset. Pass the environment without it, and "
            "apply it yourself."
        )


class _Frames(torch.nn.Module):
    """CatFrames, with the frames as state."""

    def __init__(self, transform: Any, key: Any, to: Any, name: str) -> None:
        super().__init__()
        self.key, self.to_key, self.name, self.count, self.axis = key, to, name, transform.N, transform.dim
        self.padding = None if transform.padding == "same" else transform.padding_value

    def forward(self, data: Any, state: dict[str, Any], started: Any) -> Any:
        frame = data[self.key].float()
        blank, depth = frame if self.padding is None else frame * 0 + self.padding, frame.shape[self.axis]
        earlier = either(started, state[self.name], torch.cat([blank] * self.count, self.axis))
        state[self.name] = torch.cat(
            [earlier.narrow(self.axis, depth, depth * (self.count - 1)), frame], self.axis
        )
        return data.set(self.to_key, state[self.name].to(data[self.key].dtype))


class _Count(torch.nn.Module):
    """StepCounter, for a policy that reads the count."""

    def __init__(self, key: Key) -> None:
        super().__init__()
        self.key = key

    def forward(self, data: Any, state: dict[str, Any], started: Any) -> Any:
        count = state[self.key[-1]]
        state[self.key[-1]] = count + 1
        return data.set(self.key, count.long())
