"""The steps between an environment and a network, for observations and for actions."""
