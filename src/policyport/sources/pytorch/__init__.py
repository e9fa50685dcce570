"""What every PyTorch-based adapter shares: safe copies, tracing, sampling and reading weights."""
