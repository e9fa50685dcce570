"""A module that computes in float64 is shown its observations before they are rounded."""

import numpy as np
import pytest
import torch
from torch import nn

import policyport


class FromOrigin(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("origin", torch.tensor([5_400_000, 450_000]))

    def forward(self, position):
        return nn.functional.linear((position - self.origin).float(), self.weight, self.bias)


@pytest.mark.parametrize("given_as", [nn.Module.eval, torch.jit.script])
def test_a_module_that_rounds_only_after_its_origin_is_refused(given_as, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(policyport.VerificationError, match="float64"):
        policyport.export(given_as(FromOrigin()), tmp_path, example=np.array([5_400_000.3, 450_000.7]))
