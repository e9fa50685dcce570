"""Values for the noise inputs of a sampling policy."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, TensorSpec


def draw_noise(specs: Iterable[TensorSpec], rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    noise = {}
    for spec in specs:
        draw = rng.random if spec.noise == "uniform" else rng.standard_normal
        noise[spec.name] = draw((rows, *spec.shape), dtype=np.float32)
    return noise


def neutral_noise(specs: Iterable[TensorSpec], rows: int) -> dict[str, np.ndarray]:
    """Return the noise on which the policy takes its deterministic action."""
    return {spec.name: np.full((rows, *spec.shape), spec.neutral, np.float32) for spec in specs}


def noise_for_checks(manifest: Manifest, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the noise on which a policy is compared with its original: neutral, unless it needs noise."""
    specs = manifest.signature.having(Role.NOISE)
    return draw_noise(specs, rows, rng) if manifest.needs_noise else neutral_noise(specs, rows)
