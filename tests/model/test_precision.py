import numpy as np
import torch

from umbel.model.weights import convert


def test_bfloat16_rounds_as_torch_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    bits[:50_000] = bits[:50_000] & 0xFFFF0000 | 0x8000  # ties
    values = np.append(bits.view(np.float32), np.float32([np.inf, -np.inf, 3.4e38, -0.0]))
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(convert(convert(values, "bfloat16"), "float32"), expected)
