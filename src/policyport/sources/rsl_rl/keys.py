"""The options of rsl_rl's models, with those that Isaac Lab and mjlab write beside them."""

from dataclasses import replace

from policyport.sources.rebuilding.keys import Keys

_CNN = Keys(
    followed="output_channels kernel_size stride dilation padding norm activation max_pool global_pool",
    harmless="flatten",  # no model can be built without it
)
_CNNS = replace(_CNN, each=_CNN)  # one for all images, or one for each
_SHARED = (
    "class_name activation noise_std_type state_dependent_std rnn_type rnn_hidden_dim rnn_hidden_size "
    "rnn_num_layers"
)
# Before 4.0, the section `policy` describes both networks.
POLICY = Keys(
    followed=f"{_SHARED} actor_hidden_dims actor_obs_normalization critic_hidden_dims "
    "critic_obs_normalization student_hidden_dims student_obs_normalization",
    harmless="init_noise_std teacher_hidden_dims teacher_obs_normalization teacher_recurrent",
    sections={"actor_cnn_cfg": _CNNS, "critic_cnn_cfg": _CNNS},
)
MODEL = Keys(
    followed=f"{_SHARED} hidden_dims obs_normalization stochastic",
    harmless="init_noise_std",
    refused="cnns",
    sections={
        "cnn_cfg": _CNNS,
        "network_cfg": Keys(
            followed="class_name hidden_dims activation last_activation hidden_dim num_blocks expansion",
            harmless="batch_norm_momentum bn_momentum",
        ),
        "distribution_cfg": Keys(
            followed="class_name std_type std_range action_range",
            harmless="init_std learn_std",
            for_draws="log_std_range",
        ),
    },
)


def of_runner(section: str, keys: Keys) -> Keys:
    """Give the keys of the whole config, in which `section` has `keys`."""
    return Keys("clip_actions obs_groups empirical_normalization", sections={section: keys}, is_open=True)
