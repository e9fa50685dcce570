"""`--wrappers all`: every wrapper between the innermost environment and the policy."""
