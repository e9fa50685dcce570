"""The options of skrl's model instantiators, and of its scaler."""

from policyport.sources.rebuilding.keys import Keys

_LAYER = Keys(
    sections={
        "linear": Keys("in_features out_features features bias use_bias", harmless="device dtype"),
        "conv2d": Keys(
            followed="in_channels out_channels features kernel_size stride strides padding dilation groups "
            "padding_mode bias use_bias",
            harmless="device dtype",
        ),
        "flatten": Keys("start_dim end_dim"),
    }
)
_CONTAINER = Keys("name input activations", sections={"layers": Keys(each=_LAYER)})
MODEL = Keys(
    followed="class output clip_actions clip_mean_actions clip_log_std min_log_std max_log_std "
    "unnormalized_log_prob input_shape hiddens hidden_activation output_shape output_activation output_scale",
    # `reduction` joins the log-probabilities for the loss. An export gives their sum.
    harmless="initial_log_std fixed_log_std reduction return_source",
    sections={"network": Keys(each=_CONTAINER)},
)
# Each other section of `models` is the model of one role, and only some of those act.
MODELS = Keys(followed="separate", harmless="single_forward_pass")
SCALER = Keys(followed="epsilon clip_threshold", harmless="size device")
AGENT = Keys(
    followed="state_preprocessor observation_preprocessor",
    sections={"state_preprocessor_kwargs": SCALER, "observation_preprocessor_kwargs": SCALER},
    is_open=True,
    only_here="state_preprocessor_kwargs observation_preprocessor_kwargs",
)
