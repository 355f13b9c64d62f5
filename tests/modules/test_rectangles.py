import pytest
import torch

from modules.model import rectangles


def attention_and_gradients(states, mask, dtype):
    inputs = [part.to(dtype).requires_grad_() for part in states[:3]]
    output = rectangles.masked(*inputs, mask.to(dtype), 0.2)
    return [output, *torch.autograd.grad(output, inputs, states[3].to(dtype))]


@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("shared", [0, 100])  # a bias that all keys have, as Qwen2's do
def test_bfloat16_attention_on_a_cpu_is_torchs_own_in_float64(key_heads, shared):
    torch.manual_seed(0)
    shapes = (3, 6, 5, 16), (3, key_heads, 11, 16), (3, key_heads, 11, 8), (3, 6, 5, 8)
    states = [torch.randn(shape) for shape in shapes]
    states[1] += shared
    states = [part.bfloat16().double() for part in states]
    lasts = torch.randint(0, 7, (3, 1, 1, 1)) + torch.arange(5)[:, None]
    mask = torch.zeros(3, 1, 5, 11).masked_fill(torch.arange(11) > lasts, -torch.inf)
    found, expected = (attention_and_gradients(states, mask, kind) for kind in (torch.bfloat16, torch.double))
    for own, exact in zip(found, expected, strict=True):
        assert (own - exact).norm() < 0.015 * exact.norm()
