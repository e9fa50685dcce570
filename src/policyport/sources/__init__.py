"""One source per framework. Each recognises a checkpoint, loads it safely, and describes the policy."""
