import pytest
import torch
from torch.nn import functional

from fewsight.nn.ops import matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch has no oneDNN.")
@pytest.mark.parametrize("threads", [1, 2])
def test_the_product_as_a_convolution_is_the_same_and_stays_in_onednn(threads, monkeypatch, request):
    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator, requires_grad=True) for shape in ((4, 90, 64), (8, 64), (8,))
    ]
    with torch.autograd.profiler.profile() as profile:
        found = matmul.linear(*inputs)
    expected = functional.linear(*inputs)
    assert "aten::mkldnn_convolution" in {event.name for event in profile.function_events}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(each.square().mean(), inputs) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
