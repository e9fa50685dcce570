"""Replace the parts of PyTorch that its exporter cannot take. The reference uses none of this."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Dirichlet, Distribution
from torch.nn.modules import transformer

from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.formulas import FORMULAS, Replacing, mahalanobis


def _dirichlet_mode(distribution: Dirichlet) -> Tensor:
    """Return the mode, of a Beta too. Where every concentration is below 1, it is the first corner."""
    excess = (distribution.concentration - 1).clamp(min=0)
    has_no_peak = (distribution.concentration < 1).all(dim=-1, keepdim=True)
    return torch.where(has_no_peak, torch.eye(excess.shape[-1])[0], excess / excess.sum(dim=-1, keepdim=True))


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Trust the flag, which is only a hint for speed: the mask applies either way."""
    return bool(is_causal)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> Tensor:
    """Attend, with zeros for a step that sees only padding. The fused op gives those, but not its export."""
    if attn_mask is None:
        return _FUSED_ATTENTION(query, key, value, None, *rest, **options)
    allowed = attn_mask > -torch.inf if attn_mask.is_floating_point() else attn_mask
    sees = allowed.float().amax(dim=-1, keepdim=True)
    mask = torch.where(sees > 0, attn_mask, 0) if attn_mask.is_floating_point() else attn_mask
    return _FUSED_ATTENTION(query, key, value, mask, *rest, **options) * sees


def _encode(
    encoder: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    """Encode, with zeros for the padding at a sequence's end, which TransformerEncoder skips in eval mode."""
    result, padding = _ENCODE(encoder, src, mask, src_key_padding_mask, is_causal), src_key_padding_mask
    skips = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    if not skips or padding is None or mask is not None or src.ndim != 3:
        return result
    is_padding = (padding != 0).float()
    has_gaps = (is_padding[:, :-1] > is_padding[:, 1:]).float().sum(dim=1, keepdim=True) > 0
    is_skipped, zeros = ((is_padding > 0) & ~has_gaps).unsqueeze(-1), torch.zeros_like(result)
    return torch.where(is_skipped, encoder.norm(zeros) if encoder.norm else zeros, result)


_ENCODE = transformer.TransformerEncoder.forward
_FUSED_ATTENTION = torch.nn.functional.scaled_dot_product_attention
PADDED_ATTENTION = Patch(torch.nn.functional, "scaled_dot_product_attention", _attention)
UNVALIDATED_DISTRIBUTIONS = Patch(Distribution, "_validate_args", False)
_PATCHES = (
    PADDED_ATTENTION,
    Patch(transformer.TransformerEncoder, "forward", _encode),
    Patch(torch.distributions.multivariate_normal, "_batch_mahalanobis", mahalanobis),
    # Each of these replaces code that branches on a tensor's values.
    UNVALIDATED_DISTRIBUTIONS,
    Patch(Dirichlet, "mode", property(_dirichlet_mode)),
    Patch(transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
)


@contextmanager
def traceable_pytorch(*patches: Patch) -> Iterator[None]:
    """Put the substitutes in place, with any further `patches`, and turn gradients off."""
    with patched(*_PATCHES, *patches), Replacing(FORMULAS), torch.no_grad():
        yield
