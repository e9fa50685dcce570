"""Any environment that a user may pass, behind one small interface."""

from policyport.environments.environment import Environment, Episode, open_environment, play
from policyport.environments.spaces import EnvironmentSpec

__all__ = ["Environment", "EnvironmentSpec", "Episode", "open_environment", "play"]
