"""A private Decision Transformer in float32, built by transformers' class and never a checkpoint's code."""

from pathlib import Path
from typing import Any

import torch
from transformers import DecisionTransformerConfig, DecisionTransformerModel

from policyport.contract.errors import InputError, as_input_error
from policyport.frontends.pytorch.copies import check_finite, private_copy
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.sources.decision_transformer import folder

# Only these are read. Other keys can name code to download, such as an attention kernel.
_SETTINGS = (
    *("state_dim", "act_dim", "hidden_size", "max_ep_len", "action_tanh", "vocab_size", "n_positions"),
    *("n_layer", "n_head", "n_inner", "activation_function", "layer_norm_epsilon", "add_cross_attention"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"),
)
_SAVED_MASKS = ("attn.bias", "attention.bias", ".masked_bias")  # constants that old releases saved


def load_model(source: Any, options: Options) -> DecisionTransformerModel:
    if isinstance(source, Path):
        files = [options.weights] if options.weights else folder.weight_files(source)
        model = _from_files(folder.read_config(source), files, options.trust)
    elif isinstance(getattr(source, "_orig_mod", source), DecisionTransformerModel):
        model = private_copy(source)
        if options.weights:
            _assign(model, _read([options.weights], options.trust), str(options.weights))
    else:
        raise folder.other_architecture(f"The source is a {type(source).__name__}")
    check_finite(model)
    return model.float().eval().requires_grad_(False)


def _from_files(config: dict[str, Any], files: list[Path], trust: bool) -> DecisionTransformerModel:
    found, origin = _read(files, trust), str(files[0])
    with as_input_error(f"The {folder.CONFIG_FILE} is not valid", "Save the model again."):
        settings = DecisionTransformerConfig(**{key: config[key] for key in _SETTINGS if key in config})
        if (layers := settings.n_layer) > max(map(len, found), default=0):
            raise InputError(f"{origin} lacks the weights of {layers} layers. Save the model again.")
        with torch.device("meta"):  # so that sizes which the weights do not bear out take no memory
            _assign(DecisionTransformerModel(settings), found, origin)
        model = DecisionTransformerModel(settings)
    _assign(model, found, origin)
    return model


def _read(files: list[Path], trust: bool) -> list[torch_weights.Weights]:
    """Read the state dicts that the files hold. Several files are shards of one."""
    loaded = (torch_weights.load_file(file, trust) for file in files)
    found = [part for content in loaded for part in torch_weights.state_dicts(content)]
    return found if len(files) == 1 else [{name: x for shard in found for name, x in shard.items()}]


def _assign(model: torch.nn.Module, found: list[torch_weights.Weights], origin: str) -> None:
    prefix = DecisionTransformerModel.base_model_prefix
    unused = torch_weights.assign(model.state_dict(), found, origin, lambda name: [name, f"{prefix}.{name}"])
    torch_weights.refuse_unused([name for name in unused if not name.endswith(_SAVED_MASKS)], origin)
