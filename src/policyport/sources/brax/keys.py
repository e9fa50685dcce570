"""The arguments of Brax's network factories, which its checkpoints record."""

from policyport.sources.rebuilding.keys import Keys

_INITIALIZED = ("policy_network", "value_network", "q_network", "mean", "output", "cnn")
_INITIALIZERS = " ".join(f"{part}_kernel_init_fn {part}_kernel_init_kwargs" for part in _INITIALIZED)
_FACTORY = Keys(
    followed="hidden_layer_sizes policy_hidden_layer_sizes value_hidden_layer_sizes activation "
    "policy_obs_key value_obs_key distribution_type noise_std_type state_dependent_std mean_clip_scale "
    "policy_network_layer_norm",
    harmless=f"{_INITIALIZERS} init_noise_std q_network_layer_norm use_distributional_critic num_quantiles",
    refused="vision latent_vision normalise_channels cnn_output_channels cnn_kernel_size cnn_stride "
    "cnn_padding cnn_activation cnn_max_pool cnn_global_pool",
)
CONFIG = Keys(
    followed="observation_size action_size normalize_observations",
    sections={"network_factory_kwargs": _FACTORY},
)
