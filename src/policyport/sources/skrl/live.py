"""A live agent: its own model is traced, and its own `act` is the reference."""

from dataclasses import replace
from typing import Any

from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.environments.spaces import read_space
from policyport.frontends.pytorch.greedy import neutral_draws
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.rebuilding import heads, live
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, Live
from policyport.sources.rebuilding.recurrent import from_rnn
from policyport.sources.rebuilding.run import Run, in_key_order
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.skrl import ROLES

_LATE = 2**62  # a time step past every schedule of exploration
_NO_EXPLORATION = {"_exploration_noise": None, "_exploration_timesteps": 0, "training": False}


def take(original: Any, run: Run, saved: SavedPolicy | None) -> Actor:
    if not (role := next((x for x in ROLES if isinstance(getattr(original, x, None), nn.Module)), None)):
        raise InputError("This is no single skrl agent on PyTorch. Save it, and export the checkpoint.")
    agent = live.with_attributes(live.cpu_copy(original), **_NO_EXPLORATION)
    if has_states := hasattr(agent, "_observation_preprocessor"):  # from 2.0, beside the observations
        agent.cfg = live.with_attributes(agent.cfg, exploration_scheduler=None)
    key = "observation" if has_states else "state"
    model, preprocessor = getattr(agent, role), getattr(agent, f"_{key}_preprocessor")
    modules = nn.ModuleList([model, preprocessor if isinstance(preprocessor, nn.Module) else nn.Identity()])
    if saved:
        saved.load_into(*modules)
    space, choices = in_key_order(read_space(model.observation_space)), read_space(model.action_space)
    start = live.zero_state(model.get_specification().get("rnn", {}).get("sizes", []))
    are_logits = all(x for name, x in vars(model).items() if name.endswith("unnormalized_log_prob"))

    def step(modules: Any, inputs: StepInput) -> StepOutput:
        given = {f"{key}s": modules[1](live.flat(inputs.observation)), "rnn": live.as_hidden(inputs.state)}
        drawn, *_, outputs = modules[0].act(given, role=role)
        state = from_rnn(outputs.get("rnn", []), start)
        if isinstance(choices, spaces.Box):
            action = drawn if inputs.sample else outputs.get("mean_actions", drawn)
            log_prob = None
            if run.wants("log_prob") and "mean_actions" in outputs:
                log_prob = live.flat(modules[0].distribution(role=role).log_prob(action)).sum(1)
            return StepOutput(action, state, log_prob=log_prob)
        head = heads.CategoricalHead(branches=getattr(choices, "nvec", ()), are_logits=are_logits)
        output = StepOutput(q_values=drawn) if role == "q_network" else head(outputs["net_output"], inputs)
        return replace(output, next_state=state)

    def inference(observation: Any, state: Any, sample: bool) -> tuple[Any, Any]:
        agent._rnn_initial_states, agent._rnn_final_states = {"policy": state or live.as_hidden(start)}, {}
        with neutral_draws(not sample):  # which gives the best choice, or the mean clipped as draws are
            given = (live.flat(observation), None) if has_states else (live.flat(observation),)
            drawn, *_, outputs = agent.act(*given, timestep=_LATE, timesteps=_LATE)
        mean = drawn if run.options.request.sample else (outputs or {}).get("mean_actions", drawn)
        return mean, (outputs or {}).get("rnn")

    actions = Actions(spaces.box(choices.shape) if isinstance(choices, spaces.Box) else choices)
    return Actor(type(agent).__name__, modules, space, actions, Live(step, inference, [modules[1]], start))
