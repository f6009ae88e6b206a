"""The float32 products for each maker's CPUs, whichever this one is."""

import pytest
import torch

from umbel.backends.pytorch import onednn

pytestmark = pytest.mark.skipif(
    not onednn.suits(torch.float32, torch.device("cpu")), reason="needs oneDNN on x86"
)


@pytest.mark.parametrize("intel", [True, False])
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 4, 40])
def test_products(monkeypatch, intel, packed, rows):
    monkeypatch.setattr(onednn, "_is_intel", lambda: intel)
    torch.manual_seed(0)
    x, matrix, bias = torch.randn(rows, 42), torch.randn(75, 42), torch.randn(75)
    y = onednn.linear(x, onednn.pack(matrix) if packed else matrix, bias)
    torch.testing.assert_close(y, (x.double() @ matrix.double().T + bias).float())
