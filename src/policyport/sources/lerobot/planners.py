"""How each type of policy plans a chunk from a history of processed observations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lerobot.policies.act.modeling_act import ACTTemporalEnsembler
from lerobot.utils.constants import OBS_IMAGES

from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.settings import CHUNK_STEPS, ENSEMBLE, Setting, Settings
from policyport.frontends.pytorch.copies import private_copy
from policyport.sources.lerobot.denoising import schedule_of
from policyport.sources.lerobot.options import ITERATIONS
from policyport.steps.chunks import asked_playing, require_within_chunk

Batch = dict[str, torch.Tensor]  # each as [1, history, ...]


@dataclass(frozen=True)
class Planner:
    module: Any
    plan: Callable[[Any, Batch], torch.Tensor]  # with a copy of `module`: the chunk, from this step on
    length: int
    played: int
    stages: Sequence[Stage] = ()
    noise_names: Sequence[str] = ()
    ensemble: float | None = None


def planner_for(policy: Any, settings: Settings) -> Planner:
    """Describe how `policy` plans, once it is changed to play as the user asks."""
    planner = {"act": _act, "diffusion": _diffusion, "vqbet": _vqbet}[policy.config.type](policy, settings)
    policy.reset()
    return planner


def _act(policy: Any, settings: Settings) -> Planner:
    _refuse(settings, "ACT", ITERATIONS)
    config, (played, coefficient) = policy.config, asked_playing(settings)
    if played or coefficient is not None:
        require_within_chunk(played or 1, config.chunk_size)
        config.n_action_steps, config.temporal_ensemble_coeff = played or 1, coefficient
    if coefficient is not None:
        policy.temporal_ensembler = ACTTemporalEnsembler(coefficient, config.chunk_size)

    def plan(own: Any, batch: Batch) -> torch.Tensor:
        return own.predict_action_chunk({key: x[:, -1] for key, x in batch.items()})

    ensemble = config.temporal_ensemble_coeff
    return Planner(
        policy, plan, config.chunk_size, config.n_action_steps if ensemble is None else 1, ensemble=ensemble
    )


def _diffusion(policy: Any, settings: Settings) -> Planner:
    _refuse(settings, "Diffusion Policy", ENSEMBLE)
    config, model = policy.config, policy.diffusion
    now = config.n_obs_steps - 1  # the horizon starts at the oldest observation
    length = config.horizon - now
    if played := CHUNK_STEPS.read(settings):
        require_within_chunk(played, length)
        config.n_action_steps = played
    model.num_inference_steps = ITERATIONS.read(settings) or model.num_inference_steps
    model.unet = getattr(model.unet, "_orig_mod", model.unet)  # beneath torch.compile
    schedule, shape = schedule_of(model), (config.horizon, config.action_feature.shape[0])

    def plan(own: Any, batch: Batch) -> torch.Tensor:
        conditioning = own._prepare_global_conditioning(_with_cameras_stacked(batch, config))
        return schedule.denoise(own.unet, conditioning, shape)[:, now:]

    stage = Stage("sample", f"{len(schedule.table)} iterations of {schedule.name}")
    embedded = private_copy(model)
    embedded.unet.diffusion_step_encoder = torch.nn.Identity()
    return Planner(embedded, plan, length, min(config.n_action_steps, length), [stage], schedule.noise_names)


def _vqbet(policy: Any, settings: Settings) -> Planner:
    _refuse(settings, "VQ-BeT", CHUNK_STEPS, ENSEMBLE, ITERATIONS)
    config = policy.config

    def plan(own: Any, batch: Batch) -> torch.Tensor:
        return own.vqbet(_with_cameras_stacked(batch, config), rollout=True)

    stage = Stage("sample", f"codes, at a temperature of {config.bet_softmax_temperature:g}")
    names = ("primary_code", "secondary_code") if config.sequentially_select else ("codes",)
    return Planner(policy, plan, config.action_chunk_size, config.action_chunk_size, [stage], names)


def _with_cameras_stacked(batch: Batch, config: Any) -> Batch:
    cameras = [batch[key] for key in config.image_features]
    return {**batch, OBS_IMAGES: torch.stack(cameras, dim=2)} if cameras else batch


def _refuse(given: Settings, algorithm: str, *settings: Setting[Any]) -> None:
    if names := [setting.name for setting in settings if setting.name in given]:
        raise InputError(f"--set {names[0]} does not apply to LeRobot's {algorithm}. Leave it out.")
