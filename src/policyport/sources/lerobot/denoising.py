"""A diffusion policy's sampling as one loop, over a table of its scheduler's coefficients."""

from dataclasses import dataclass
from typing import Any

import torch

from policyport.contract.errors import InputError, as_input_error
from policyport.frontends.pytorch.operators import traced_loop

# The settings of each scheduler that change its formula, with the values that LeRobot gives them.
_FORMULAS: dict[str, dict[str, object]] = {
    "DDPMScheduler": {"thresholding": False, "variance_type": "fixed_small"},
    "DDIMScheduler": {"thresholding": False},
}
INITIAL, STEPS = "initial", "steps"


@dataclass(frozen=True)
class Schedule:
    """Each iteration estimates the clean chunk, and mixes that with the sample, the prediction and noise."""

    name: str
    embeddings: torch.Tensor  # of each iteration's timestep, by the U-Net's own encoder
    # By iteration: the roots of the signal's and the noise's share, and then the four weights of that mix.
    table: torch.Tensor
    draws: int  # how many of the iterations add noise
    predicts_noise: bool
    clip: float | None

    @property
    def noise_names(self) -> tuple[str, ...]:
        return (INITIAL, STEPS) if self.draws else (INITIAL,)

    def denoise(self, unet: Any, conditioning: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
        """Sample a chunk, with a `unet` that takes the embedding of a timestep."""
        initial = torch.randn(1, *shape)
        noise = torch.randn(1, self.draws, *shape) if self.draws else None

        def iterate(iteration: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
            signal, spread, of_clean, of_sample, of_prediction, of_noise = self.table[iteration][0]
            prediction = unet(sample, self.embeddings[iteration], global_cond=conditioning)
            clean = (sample - spread * prediction) / signal if self.predicts_noise else prediction
            clean = clean if self.clip is None else clean.clamp(-self.clip, self.clip)
            mixed = of_clean * clean + of_sample * sample + of_prediction * prediction
            return (
                mixed if noise is None else mixed + of_noise * noise[0][iteration.clamp(max=self.draws - 1)]
            )

        return traced_loop("denoiser", len(self.table), iterate, initial)


def schedule_of(model: Any) -> Schedule:
    """Tabulate the scheduler of LeRobot's DiffusionModel. Raises InputError for one of another formula."""
    scheduler, iterations = model.noise_scheduler, model.num_inference_steps
    name, config = type(scheduler).__name__, scheduler.config
    unlike = [
        f"{key}={config[key]}" for key, usual in _FORMULAS.get(name, {}).items() if config[key] != usual
    ]
    if name not in _FORMULAS or unlike or config.prediction_type not in ("epsilon", "sample"):
        raise InputError(
            f"The policy denoises with {name}({', '.join(unlike)}), predicting {config.prediction_type}. "
            "Only DDPM and DDIM as LeRobot sets them up are built in. Give it one of those."
        )
    with as_input_error(f"The scheduler cannot make {iterations} iterations", "Ask for fewer."):
        scheduler.set_timesteps(iterations)
    timesteps, predicts_noise = scheduler.timesteps.long(), config.prediction_type == "epsilon"
    # These stay in float32 and in the scheduler's order, since one minus a ratio near 1 magnifies rounding.
    now = scheduler.alphas_cumprod[timesteps]
    signal, spread, zeros = now**0.5, (1 - now) ** 0.5, torch.zeros_like(now)
    if name == "DDPMScheduler":
        after = torch.cat([now[1:], torch.ones(1)])
        kept, draws = now / after, int((timesteps > 0).sum())
        of_noise = ((1 - after) / (1 - now) * (1 - kept)).clamp(min=1e-20) ** 0.5 * (timesteps > 0)
        weights = [after**0.5 * (1 - kept) / (1 - now), kept**0.5 * (1 - after) / (1 - now), zeros, of_noise]
    else:
        following, draws = timesteps - config.num_train_timesteps // iterations, 0
        after = torch.where(
            following >= 0, scheduler.alphas_cumprod[following], scheduler.final_alpha_cumprod
        )
        left = (1 - after) ** 0.5  # DDIM keeps the predicted noise as it was before the clip
        direction = [zeros, left] if predicts_noise else [left / spread, -left * signal / spread]
        weights = [after**0.5, *direction, zeros]
    clip = float(config.clip_sample_range) if config.clip_sample else None
    table = torch.stack([signal, spread, *weights], dim=1)
    embeddings = torch.cat([model.unet.diffusion_step_encoder(timestep[None]) for timestep in timesteps])
    return Schedule(name.removesuffix("Scheduler"), embeddings, table, draws, predicts_noise, clip)
