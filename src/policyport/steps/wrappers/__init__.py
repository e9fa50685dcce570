"""From the wrappers of an environment to steps."""
