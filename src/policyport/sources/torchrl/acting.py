"""A module between its transforms: once as a step to trace, and once as TorchRL runs it in a rollout."""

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
from policyport.environments.torchrl import Entry, Key, space_of
from policyport.frontends.patches import Patch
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


def _call(policy: Any, data: Any, sample: bool) -> Any:
    mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
    with set_exploration_type(mode), set_recurrent_mode(False):
        return data.update(policy(data))


@dataclass(frozen=True)
class Acting:
    observed: Mapping[KeyPath, Entry]
    memory: Mapping[str, tuple[Key, Key, torch.Tensor]]
    wanted: Collection[str]
    acted: Mapping[KeyPath, Entry] = field(default_factory=dict)
    chosen_at: Key = ()  # where the policy writes the action that its scores decide
    explores_by_epsilon: bool = False  # which `assemble` adds

    def run(self, parts: Any, inputs: StepInput) -> tuple[Any, dict[str, Any]]:
        """Give the TensorDict as the policy leaves it, and the next state."""
        rows, state = {}, dict(inputs.state)
        for path, entry in self.observed.items():
            row = entry.encoded(spaces.pick(inputs.observation, path))
            rows[entry.key] = row.float() if row.is_floating_point() else row
        data = parts["transforms"].observe(TensorDict(rows, row.shape[:1]), state, inputs.started)
        never = torch.zeros(row.shape[0], 1, dtype=torch.bool)
        data[IS_INIT] = never if inputs.started is None else ~inputs.started.reshape(-1, 1)
        data.update({key: state[name] for name, (key, _, _) in self.memory.items()})
        data = _call(parts["policy"], data, inputs.sample and not self.explores_by_epsilon)
        return data, state | {name: data[key] for name, (_, key, _) in self.memory.items()}

    def step(self, parts: Any, inputs: StepInput) -> StepOutput:
        data, state = self.run(parts, inputs)
        return self._output(parts["policy"], data, parts["transforms"].act(data.copy()), state)

    def roll(self, policy: Any, env: Any, query: ReferenceInput) -> StepOutput:
        """Take one step of a rollout, without a batch axis. `env` holds the transforms, if there are any."""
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
            data = _call(policy, data, query.sample)
            taken = data if env is None else env.transform.inv(data)
            return self._output(policy, data.unsqueeze(0), taken.unsqueeze(0), (taken, frames))

    def _output(self, policy: Any, data: Any, taken: Any, state: Any) -> StepOutput:
        action = {path: entry.decoded(taken[entry.key]) for path, entry in self.acted.items()}
        output = scored(policy, data, self.chosen_at, self.wanted)
        return replace(output, action=spaces.nest(space_of(self.acted), action), next_state=state)
