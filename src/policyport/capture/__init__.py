"""From a described policy to its graph, signature and reference. Knows no RL framework."""
