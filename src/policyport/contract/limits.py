"""Limits on what is read from a stranger's file, set well above real use."""

MAX_NESTING = 32
MAX_JSON_BYTES = 256 * 2**20
MAX_YAML_BYTES = 2**20
MAX_MODEL_BYTES = 2**31 - 2**24  # what one protobuf or flatbuffer holds, with room for the graph
MAX_TENSOR_ELEMENTS = 2**27
MAX_ARCHIVE_MEMBERS = 20_000
MAX_ARCHIVE_BYTES = 8 * 2**30
MAX_ARCHIVE_EXPANSION = 200
# Small archives may expand freely: a trace of blank images compresses a thousandfold.
FREE_ARCHIVE_BYTES = 256 * 2**20


# How many episodes of one model a server keeps the state of, and for how long.
MAX_EPISODES = 2048
IDLE_SECONDS = 300  # Triton's default would forget an episode after one second without a step
