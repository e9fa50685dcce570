"""A live agent of PPO or C51, which is traced through its own method."""

from typing import Any

import torch

from policyport.contract import spaces
from policyport.frontends.pytorch.copies import private_copy
from policyport.frontends.pytorch.distributions import describe_distribution, noting_draws
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.cleanrl.checkpoint import observed, read
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, Live, zero_row
from policyport.sources.rebuilding.run import Run


def take(thing: Any, run: Run) -> Actor:
    agent, is_c51 = private_copy(thing), hasattr(thing, "atoms")
    if run.options.weights:
        read(run.options.weights, run.options.trust).load_into(agent)
    space, step = observed(run, agent), _c51 if is_c51 else _ppo
    with run.checking_sizes(space), torch.no_grad():
        output = step(agent, StepInput(zero_row(space)))
    choice = output.choices().get(())
    actions = (
        Actions(spaces.Discrete(choice.logits.shape[-1])) if choice else Actions.within(output.action.numel())
    )
    return Actor("C51" if is_c51 else "PPO", agent, space, actions, Live(step))


def _ppo(agent: Any, inputs: StepInput) -> StepOutput:
    with noting_draws(inputs.sample) as drawn:
        action, log_prob, _, value = agent.get_action_and_value(inputs.observation)
    (given,) = drawn
    return StepOutput(action, distribution=describe_distribution(given), log_prob=log_prob, value=value[:, 0])


def _c51(agent: Any, inputs: StepInput) -> StepOutput:
    action = agent.get_action(inputs.observation)[0]
    returns = [agent.get_action(inputs.observation, action * 0 + index)[1] for index in range(agent.n)]
    return StepOutput(action, q_values=(torch.stack(returns, 1) * agent.atoms).sum(2))
