"""Any environment that a user may pass, behind one small interface."""

from policyport.environments.environment import Environment, open_environment
from policyport.environments.episodes import Episode, play
from policyport.environments.wrappers import Layers, read_layers

__all__ = ["Environment", "Episode", "Layers", "open_environment", "play", "read_layers"]
