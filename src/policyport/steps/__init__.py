"""Everything around a network, as one kind of step."""
