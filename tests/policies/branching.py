"""PyTorch policies that branch and loop, as people write them. Each takes one row of six numbers."""

import math

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.step, self.head = nn.Linear(6, 3), nn.Linear(6, 6), nn.Linear(6, 2)
        wide = (
            nn.Sequential(nn.Linear(6, 80), nn.ELU(), nn.Linear(80, 80), nn.Linear(80, 2)) for _ in range(3)
        )
        self.skills = nn.ModuleList(wide)


class Fallback(Base):
    def forward(self, obs):
        if obs[:, 0].abs().max() > 1:
            return -0.5 * obs[:, :2]
        action = self.skills[0](obs).tanh()
        assert not action.isnan().any(), f"NaN in {action}"
        if action.norm() > 100:
            raise ValueError("too large")
        return action


class InSequence(Base):
    def forward(self, obs):
        if obs[0, 0] > 0 and obs[0, 1] > 0:
            obs = self.step(obs)
        if obs[0, 2].item() < -0.5:
            obs *= 2
        elif float(obs[0, 3]) > 1:
            obs = obs.flip(1)
        x, y = obs[0, :2].tolist()
        return self.skills[0](obs) * max(x, y, 0.5)


class ChosenSkill(Base):
    def forward(self, obs):
        return self.skills[self.gate(obs).argmax(-1).item()](obs)


class SkillByName(Base):
    def forward(self, obs):
        by_number = dict(enumerate(self.skills))
        first = by_number[int(self.gate(obs).argmax())](obs)
        return first + self.skills[(obs[0, 0] > 0).long() + (obs[0, 1] > 0).long()](-obs)


class Routed(Base):
    def forward(self, obs):
        choice, action = self.gate(obs).argmax(-1), torch.zeros(len(obs), 2)
        for index, skill in enumerate(self.skills):
            mask = choice == index
            action[mask] = skill(obs[mask])
        return action


class RoutedIfAny(Base):
    def forward(self, obs):
        choice, action = self.gate(obs).argmax(-1), torch.zeros(len(obs), 2)
        for index, skill in enumerate(self.skills):
            (rows,) = torch.where(choice == index)
            if rows.numel():
                action[rows] = skill(obs[rows])
        return action


class RoutedTokens(Base):
    def forward(self, obs):
        tokens = torch.stack([obs, obs.flip(1), -obs], 1)
        mask, out = tokens[..., 0] > 0, torch.zeros(len(obs), 3, 2)
        out[mask] = self.skills[0](tokens[mask])
        out[~mask] = self.skills[1](tokens[~mask])
        return out.mean(1)


class Breaks(Base):
    def forward(self, obs):
        x = obs
        for step in range(20):
            change = self.step(x).tanh() - x
            x = x + change / (1 + step / 4)
            if change.abs().max() < 0.01:
                break
        return self.head(x)


class Converges(Base):
    def forward(self, obs):
        x, steps = obs, 0
        while x.norm() > 0.5:
            x -= 0.5 * x + 0.05 * self.step(x).sin()
            steps += 1
        return self.head(x) + 0.1 * steps


class Denoises(Base):
    def forward(self, obs):
        x = obs
        for step in range(40):
            x = 0.9 * x + self.step(x + obs).tanh() / (step + 1)
        return self.head(x)


class Cond(Base):
    def forward(self, obs):
        return torch.cond(obs.sum() > 0, self.skills[0], lambda x: self.head(x), (obs,))


class WhileLoop(Base):
    def forward(self, obs):
        _, x = torch.while_loop(
            lambda i, x: (i < 12) & (x.abs().sum() > 1.5),
            lambda i, x: (i + 1, 0.7 * x + 0.1 * torch.cond(x[0, 0] > 0, self.step, torch.sin, (x,)).tanh()),
            (torch.tensor(0), obs),
        )
        return self.head(x)


class Hysteresis(Base):
    def __init__(self):
        super().__init__()
        self.is_recovering = False

    def reset(self):
        self.is_recovering = False

    def forward(self, obs):
        if obs[0, 0] > 1:
            self.is_recovering = True
        elif obs[0, 0] < -1:
            self.is_recovering = False
        return self.head(obs) if self.is_recovering else self.skills[0](obs)


class Replans(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("plan", torch.zeros(1, 6))
        self.steps = 0

    def reset(self):
        self.steps, self.plan = 0, torch.zeros(1, 6)

    def forward(self, obs):
        if self.steps % 3 == 0:
            self.plan = torch.cat([skill(obs) for skill in self.skills], 1)
        action, self.plan = self.plan[:, :2], self.plan.roll(-2, 1)
        self.steps += 1
        return action


class Solves(Base):
    def forward(self, obs):
        matrix = self.step(obs).tanh().view(-1, 2, 3)
        square = matrix.mT @ matrix + torch.eye(3)
        pivoted = square.flip(1) * (1 - 0.999 * torch.eye(3) * torch.tensor([1.0, 0, 0]))
        x = torch.linalg.solve(pivoted, self.gate(obs).tanh())[..., None]
        x = torch.linalg.inv(square) @ x + torch.cholesky_solve(x, torch.linalg.cholesky(square))
        return (matrix @ x)[..., 0]


class Scripted(Base):
    def forward(self, obs):
        if obs[0, 0] > 1:
            return -obs[:, :2]
        assert bool(obs.isfinite().all())
        x = obs
        for _ in range(6):
            x = 0.6 * x + 0.1 * self.step(x)
            if x.norm() < 0.5:
                break
        gains = [1.0, -2.0, 0.5]
        return self.head(x) * gains[int(self.gate(obs).argmax())]


class OnNumbers(Base):
    def forward(self, obs):
        x, y = obs[0, :2].tolist()
        heading = math.atan2(y, x)
        if math.hypot(x, y) < 0.7:
            return self.head(obs) * math.cos(heading)
        for _ in range(self.gate(obs).argmax().item() + 1):
            obs = self.step(obs)
        return self.skills[max(0, min(2, round(heading)))](obs)


class GivesAnInt(Base):
    def forward(self, obs):
        return 2 if obs[0, 0] > 1 else self.gate(obs).argmax().item()
