"""This package rebuilds a policy from its weights and config, without its framework."""
