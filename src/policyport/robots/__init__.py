"""A robot's controller: the formats of its settings, its steps, its plain reference, and its scene."""
