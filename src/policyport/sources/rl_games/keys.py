"""The options of rl_games' networks, with those that its own configs and IsaacGymEnvs' add."""

from policyport.sources.rebuilding.keys import Keys

_CONTINUOUS = Keys(
    followed="mu_activation sigma_activation fixed_sigma",
    harmless="mu_init sigma_init learn_sigma",
    for_draws="min_sigma logstd_bounds sigma_parametrization",  # which no release up to 1.6.5 reads
)
_MLP = Keys(
    followed="units activation",
    # Wherever a norm is built, its tensors are refused.
    harmless="initializer regularizer normalization norm_only_first_layer",
    refused="d2rl",
)
MODEL = Keys(followed="name")
NETWORK = Keys(
    followed="name separate value_activation log_std_bounds",
    # `disc` is AMP's discriminator, and `inputs` what IsaacGymEnvs joins into the observation. `lstm` and
    # `rnn1` stand in rl_games' own configs, and it reads neither.
    harmless="normalization value_shape joint_obs_actions disc inputs lstm rnn1",
    refused="cnn central_value",
    sections={
        "space": Keys(sections={"continuous": _CONTINUOUS, "discrete": Keys(), "multi_discrete": Keys()}),
        "mlp": _MLP,
        "rnn": Keys(followed="name units layers layer_norm before_mlp concat_input concat_output"),
    },
)
PARAMS = Keys(
    sections={
        "model": MODEL,
        "network": NETWORK,
        "env": Keys("clip_observations clip_actions", is_open=True, only_here="clip_observations"),
        "config": Keys("normalize_input clip_actions use_action_masks", is_open=True),
    },
    is_open=True,
)
TASK = Keys("clipObservations clipActions", is_open=True)  # the `env` of IsaacGymEnvs' task
