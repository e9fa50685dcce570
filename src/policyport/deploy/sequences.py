"""How many episodes a server keeps the state of, and for how long. Triton calls an episode a sequence."""

MAX_EPISODES = 2048  # of one model, under way at once
IDLE_SECONDS = 300  # Triton's default would forget an episode after one second without a step
