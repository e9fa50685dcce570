"""Each objective as a PyTorch user writes it, with the framework's own methods and torch.optim.Adam."""

import copy

import torch
from torch.nn import functional


def stepper(network, loss_of, max_norm, learning_rate, after=lambda: None):
    """A function from a batch of arrays to its loss, which trains `network`."""
    parameters = list(network.parameters())
    optimizer = torch.optim.Adam(parameters, learning_rate, eps=1e-5)

    def step(batch):
        loss = loss_of(**{name: torch.as_tensor(array) for name, array in batch.items()})
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        after()
        return loss.item()

    return step


def dqn_step(q_net, learning_rate):
    target = copy.deepcopy(q_net)

    def loss_of(obs, action, reward, discount, next_obs):
        with torch.no_grad():
            best = q_net(next_obs).argmax(dim=1, keepdim=True)
            aim = reward + discount * target(next_obs).gather(1, best).flatten()
        return functional.smooth_l1_loss(q_net(obs).gather(1, action.long()[:, None]).flatten(), aim)

    @torch.no_grad()
    def follow():
        for slow, fast in zip(target.parameters(), q_net.parameters(), strict=True):
            slow.lerp_(fast, 0.01)

    return stepper(q_net, loss_of, 10, learning_rate, follow)


def ppo_step(policy, learning_rate, normalize=lambda obs: obs):
    def loss_of(obs, sample, log_prob, advantage, returns, action_mask=None):
        masks = {} if action_mask is None else {"action_masks": action_mask}
        values, now, entropy = policy.evaluate_actions(
            torch.as_tensor(normalize(obs.numpy())), sample, **masks
        )
        ratio = (now - log_prob).exp()
        surrogate = torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        return (
            -surrogate.mean() + 0.5 * functional.mse_loss(values.flatten(), returns) - 0.001 * entropy.mean()
        )

    return stepper(policy, loss_of, 0.5, learning_rate)


def imitation_step(network, learning_rate):
    def loss_of(obs, action):
        return functional.cross_entropy(network(obs), action.long())

    return stepper(network, loss_of, 1, learning_rate)
