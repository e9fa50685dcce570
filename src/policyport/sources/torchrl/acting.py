"""Acting with a module: once as a function to trace, and once as TorchRL runs it in a rollout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import TensorSpec
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import DistributionalQValueModule, set_recurrent_mode
from torchrl.modules.distributions import truncated_normal

from policyport.contract import spaces
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import KeyPath
from policyport.environments.torchrl import Entry, Key, as_key, space_of
from policyport.frontends.patches import Patch
from policyport.frontends.pytorch.greedy import neutral_draws
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.torchrl.reading import IS_INIT, scored


def _expected_return(head: Any, log_probabilities: torch.Tensor, support: Any = None) -> torch.Tensor:
    return (log_probabilities.exp() * head.support.unsqueeze(-1)).sum(-2)


# Each replaces code that branches on a tensor's values.
PATCHES = (
    Patch(DistributionalQValueModule, "_support_expected", _expected_return),
    Patch(truncated_normal, "any", lambda _: False),
    Patch(TensorSpec, "project", lambda spec, x: spec._project(x) if x.is_floating_point() else x),
)


def call(policy: Any, data: Any, sample: bool) -> Any:
    mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
    with set_exploration_type(mode), set_recurrent_mode(False):
        result = policy(data)
    return data if result is None else data.update(result)


def as_tensordict(tensors: Any, entries: Mapping[KeyPath, Entry] | None = None) -> Any:
    """Make a batch from tensors that stand by their keys, or else that are nested as `entries` say."""
    if entries:
        tensors = {entry.key: entry.encoded(spaces.pick(tensors, path)) for path, entry in entries.items()}
    types = {torch.float64: torch.float32, torch.int32: torch.long}
    rows = {key: x.to(types.get(x.dtype, x.dtype)) for key, x in tensors.items()}
    return TensorDict(rows, next(iter(rows.values())).shape[:1])


def as_entries(data: Any) -> dict[Key, torch.Tensor]:
    return {as_key(key): x for key, x in data.items(True, True)}


def decoded(data: Any, acted: Mapping[KeyPath, Entry]) -> Any:
    """Give the action in `data` as the environment's space has it."""
    return spaces.nest(space_of(acted), {path: x.decoded(data[x.key]) for path, x in acted.items()})


@dataclass(frozen=True)
class Acting:
    observed: Mapping[KeyPath, Entry]
    memory: Mapping[str, tuple[Key, Key, torch.Tensor]]
    wanted: Collection[str]
    is_transformed: bool  # whether transforms have made the observation into entries of a TensorDict
    acted: Mapping[KeyPath, Entry] = field(default_factory=dict)
    for_inverses: Collection[Key] = ()  # the action's keys, if transforms still change it
    chosen_at: Key = ()  # where the policy writes the action that its scores decide
    explores_by_epsilon: bool = False  # which `assemble` adds
    draws: bool = False  # whether the export has noise inputs

    def given(self, inputs: StepInput) -> Any:
        """Make the TensorDict that the policy is called with."""
        data = as_tensordict(inputs.observation, None if self.is_transformed else self.observed)
        never = torch.zeros(data.shape[0], 1, dtype=torch.bool)
        data[IS_INIT] = never if inputs.started is None else ~inputs.started.reshape(-1, 1)
        return data.update({key: inputs.state[name] for name, (key, _, _) in self.memory.items()})

    def step(self, parts: Any, inputs: StepInput) -> StepOutput:
        data = call(parts["policy"], self.given(inputs), inputs.sample and not self.explores_by_epsilon)
        state = {name: data[key] for name, (_, key, _) in self.memory.items()}
        if not self.for_inverses:
            return self._output(parts["policy"], data, decoded(data, self.acted), state)
        entries = {key: data[key] for key in (*inputs.observation, *self.for_inverses)}
        return self._output(parts["policy"], data, entries, state)

    def roll(self, policy: Any, env: Any, query: ReferenceInput) -> StepOutput:
        """Take one step of a rollout. `env` holds the transforms, if there are any.

        They are those of a single environment, while the policy gets a batch axis, as it did in training.
        """
        rows = {
            x.key: x.encoded(torch.tensor(spaces.pick(query.observation, at)))[0]
            for at, x in self.observed.items()
        }
        data, (last, frames) = TensorDict(rows), query.state or (None, {})
        if last is not None:
            data = last.get("next", TensorDict()).clone().update(data)
        if env is not None:
            data.update(env.base_env.full_done_spec.zero())
            for name, frame in frames.items():
                env.transform.get_buffer(name).copy_(frame)
            if last is None:
                data = env.transform._reset(TensorDict(), data)
            else:  # the export gets no reward, so any reward must give the same action
                data = env.transform._step(last, data.update(env.base_env.full_reward_spec.rand()))
            frames = {name: x.clone() for name, x in env.transform.named_buffers() if "_cat_buffers" in name}
        data[IS_INIT] = torch.tensor([last is None])
        with torch.no_grad():
            with neutral_draws(self.draws and not query.sample):
                batch = call(policy, data.unsqueeze(0), query.sample)
            taken = batch[0] if env is None else env.transform.inv(batch[0])
            return self._output(policy, batch, decoded(taken.unsqueeze(0), self.acted), (taken, frames))

    def _output(self, policy: Any, data: Any, action: Any, state: Any) -> StepOutput:
        return replace(scored(policy, data, self.chosen_at, self.wanted), action=action, next_state=state)
