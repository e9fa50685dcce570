"""A scripted trot, which stands in for a trained network: an observation goes in, and an action comes out."""

import torch

DIAGONAL = torch.tensor([1.0, -1.0, -1.0, 1.0])  # legs of one sign swing together
SIDE = torch.tensor([-1.0, 1.0, -1.0, 1.0])


class Trot(torch.nn.Module):
    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        forward, _, turning, _, _, scaled_yaw_rate, sin, cos = obs.split(1, dim=1)
        stride = 1.3 * forward + 0.5 * SIDE * (turning - 2 * scaled_yaw_rate)
        lift = 0.7 * torch.relu(DIAGONAL * cos)
        hips, knees = lift - stride * DIAGONAL * sin, -2 * lift
        return torch.stack([hips, knees], dim=2).flatten(1)
