"""One tracer per tensor library: a step function in, a subgraph out. Every patch of a global is made here."""
