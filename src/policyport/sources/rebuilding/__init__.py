"""Rebuilding a policy from weights and a config, without its framework. Written once, for every source."""
