"""Trace a step that is written in PyTorch, with torch.export."""
