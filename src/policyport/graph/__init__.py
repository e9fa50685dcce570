"""Building, tidying and lowering the one graph that every source becomes."""
