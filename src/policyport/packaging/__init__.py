"""Packages for consumers that run a bundle's files themselves. Each kind is one module with `write`."""
