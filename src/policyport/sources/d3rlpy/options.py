"""The keywords of `export` and the settings that this source takes."""

from policyport.contract.settings import ACTION_BOUNDS, Setting, lengths, one_of, positive, text

ACTIVATIONS = ("relu", "tanh", "gelu", "swish", "none")
ALGORITHM = Setting("algorithm", "DiscreteCQL", text, "the algorithm that saved the weights")
ACTIVATION = Setting(
    "activation", "tanh", one_of(*ACTIVATIONS), "the function after every layer of the encoders"
)
QUANTILES = Setting(
    "quantiles", "32", lambda value: lengths(value)[0], "the critic's quantiles of each action, or 1 for none"
)
ACTION_SAMPLES = Setting(
    "n_action_samples", "100", lambda value: lengths(value)[0], "how many draws it picks from"
)
FLEXIBILITY = Setting("action_flexibility", "0.3", positive, "how far the action may leave the imitator's")
SCALER = Setting("observation_scaler", "pixel", one_of("pixel", "none"), "whether pixels are divided by 255")
FOR_BARE_WEIGHTS = (ALGORITHM, ACTIVATION, QUANTILES, ACTION_SAMPLES, FLEXIBILITY, SCALER, ACTION_BOUNDS)
