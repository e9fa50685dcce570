"""Describing a LeRobot policy: a network that plans chunks, inside its processors, history and queue."""

from typing import Any

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.signature import CHUNK
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.lerobot.folder import TYPES
from policyport.sources.lerobot.loading import Whole
from policyport.sources.lerobot.observing import plan_observation
from policyport.sources.lerobot.planners import planner_for
from policyport.sources.lerobot.processing import Processing
from policyport.sources.lerobot.processors import network_keys
from policyport.sources.lerobot.reference import Reference
from policyport.steps.base import Step
from policyport.steps.chunks import ActionQueue, TemporalEnsemble
from policyport.steps.history import History


class _Frames(History):
    @property
    def stages_in(self) -> list[Stage]:
        text = f"the last {self.length} observations, which start as the first"
        return [Stage("history", text)] if self.length > 1 else []


def describe_policy(whole: Whole, options: Options) -> LoadedPolicy:
    policy, config, gives_chunk = whole.policy, whole.policy.config, CHUNK in options.request.outputs
    planner = planner_for(policy, options.settings)
    observed = plan_observation(config, whole.processors, options)
    parts = spaces.leaves(observed.preprocessing.space)
    cameras = [key for key, path in observed.places.items() if parts[path].dtype == "uint8"]
    processing = Processing(whole.processors, observed.places, cameras, network_keys(config))
    planned = spaces.box(config.action_feature.shape)
    action = processing.action_space(planned)
    steps: list[Step] = [
        *([] if planner.ensemble is None else [TemporalEnsemble(planned, planner.length, planner.ensemble)]),
        processing,
        _Frames(
            name="history",
            length=config.n_obs_steps,
            started=(lambda state: state.started()) if config.n_obs_steps > 1 else None,
            own_types=("uint8",),
        ),
        ActionQueue(action, planner.length, planner.played, gives_chunk),
    ]

    def step(own: Any, inputs: StepInput) -> StepOutput:
        return StepOutput(planner.plan(own, inputs.observation))

    return LoadedPolicy(
        Provenance("lerobot", TYPES[config.type], versions=versions("lerobot", "torch", "diffusers")),
        observed.preprocessing,
        TorchNetwork(planner.module, step, one_row_only=True, noise_names=planner.noise_names),
        Reference(policy, whole.processors, observed.places, gives_chunk),
        action,
        steps=steps,
        stages=[Stage("network", TYPES[config.type]), *planner.stages],
        needs_noise=bool(planner.noise_names),
        statistics=dict(observed.statistics.items()),
        rounds_observations=True,
        may_sort=False,
        findings=whole.findings,
    )
