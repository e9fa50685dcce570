import pytest
from torch.distributions import Distribution, Normal


@pytest.fixture(autouse=True)
def _distributions_as_they_were(monkeypatch):
    """rsl_rl and skrl turn PyTorch's checks off for good, and rsl_rl 2 overwrites the switch itself."""
    monkeypatch.setattr(Normal, "set_default_validate_args", Normal.set_default_validate_args)
    monkeypatch.setattr(Distribution, "_validate_args", Distribution._validate_args)
