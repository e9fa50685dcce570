"""CartPole after a change of hardware."""

import gymnasium


def changed_cartpole():
    """A pole six times as long, on a motor of half the strength."""
    env = gymnasium.make("CartPole-v1")
    physics = env.unwrapped
    physics.length, physics.force_mag = 3.0, 5.0
    physics.polemass_length = physics.masspole * physics.length
    return env
