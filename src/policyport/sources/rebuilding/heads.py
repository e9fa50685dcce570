"""From a network's last numbers to a distribution, and from that to the reference's action.

A head takes those numbers and the step's inputs. Squashed and Beta heads act within [-1, 1], and choose for
themselves. The others leave that to `assemble`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import softplus

from policyport.frontends.step import Categorical, Gaussian, StepInput, StepOutput


class Head(nn.Module):
    """The plain head takes the output of `layers` as the action."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        return StepOutput(self.layers(x))


class QHead(Head):
    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        return StepOutput(q_values=self.layers(x))


class CategoricalHead(Head):
    def __init__(self, *layers: nn.Module, branches: Sequence[int] = (), are_logits: bool = True) -> None:
        super().__init__(*layers)
        self.branches, self.are_logits = tuple(map(int, branches)), are_logits

    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        logits = self.layers(x) if self.are_logits else self.layers(x).clamp(min=1e-30).log()
        return StepOutput(distribution=Categorical(logits, self.branches), allowed=inputs.action_mask)


class GaussianHead(Head):
    """The mean comes from `layers`, and the std or its log from `spread`, or else each is half the input."""

    def __init__(
        self,
        *layers: nn.Module,
        spread: nn.Module | None = None,
        is_log: bool,
        std_range: Sequence[float] | None = None,
    ) -> None:
        super().__init__(*layers)
        self.spread, self.is_log, self.std_range = spread, is_log, std_range

    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        mean, spread = x.chunk(2, -1) if self.spread is None else (x, self.spread(x))
        std = spread.exp() if self.is_log else spread
        std = std if self.std_range is None else std.clamp(*self.std_range)
        return StepOutput(distribution=Gaussian(self.layers(mean), std))


class SquashedHead(Head):
    """The action is the tanh of a Gaussian. A later rescaling takes `log_scale` off the log-probability."""

    def __init__(self, std: Callable[[torch.Tensor], torch.Tensor], log_scale: float = 0) -> None:
        super().__init__()
        self.std, self.log_scale = std, log_scale

    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        mean, spread = x.chunk(2, -1)
        normal = torch.distributions.Normal(mean, self.std(spread), validate_args=False)
        raw = normal.rsample() if inputs.sample else mean
        log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return StepOutput(raw.tanh(), log_prob=(normal.log_prob(raw) - log_slope).sum(-1) - self.log_scale)


def log_std_between(low: float, high: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that gives a std, whose log a tanh keeps between `low` and `high`."""
    return lambda spread: (low + (high - low) * (spread.tanh() + 1) / 2).exp()


class BetaHead(Head):
    """The action is drawn from a Beta distribution with one peak, or is its mean."""

    def __init__(self, log_scale: float = 0) -> None:
        super().__init__()
        self.log_scale = log_scale

    def forward(self, x: torch.Tensor, inputs: StepInput) -> StepOutput:
        first, second = (softplus(x) + 1).chunk(2, -1)
        beta = torch.distributions.Beta(first, second, validate_args=False)
        share = beta.rsample() if inputs.sample else first / (first + second)
        log_prob = beta.log_prob(share.clamp(1e-6, 1 - 1e-6)) - math.log(2)
        return StepOutput(2 * share - 1, log_prob=log_prob.sum(-1) - self.log_scale)


def choose_action(output: StepOutput, sample: bool) -> StepOutput:
    """Choose the action where a step left that to `assemble`, by PyTorch's own distributions."""
    if output.action is not None:
        return output
    if isinstance(given := output.distribution, Gaussian):
        normal = torch.distributions.Normal(given.mean, given.std, validate_args=False)
        action = normal.rsample() if sample else given.mean
        return replace(output, action=action, log_prob=normal.log_prob(action).sum(-1))
    if not isinstance(given, Categorical):
        return replace(output, action=output.q_values.argmax(-1))
    logits = given.logits if output.allowed is None else given.logits.masked_fill(~output.allowed, -math.inf)
    parts = logits.split(given.groups or logits.shape[-1], -1)
    choices = [torch.distributions.Categorical(logits=part, validate_args=False) for part in parts]
    actions = [x.sample() if sample else part.argmax(-1) for x, part in zip(choices, parts, strict=True)]
    log_prob = sum(x.log_prob(action) for x, action in zip(choices, actions, strict=True))
    return replace(output, action=torch.stack(actions, -1) if given.groups else actions[0], log_prob=log_prob)
