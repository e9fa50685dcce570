"""The policyport command, on a machine that has no training framework."""

import sys

from policyport.cli import main

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(("torch", "tensorflow", "keras", "stable_baselines3", "tianshou")))
    main()
