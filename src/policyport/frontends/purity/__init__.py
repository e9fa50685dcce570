"""Find what a trace would freeze, for any library: memory, clocks, and draws from Python or numpy."""
