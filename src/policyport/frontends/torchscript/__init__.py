"""Trace a TorchScript module, with whatever it remembers as explicit state."""
