"""The contract as data: spaces, signature, manifest, trace and errors. Knows no framework."""
