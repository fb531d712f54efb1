"""The CPU's matrix products through oneDNN, whether or not this processor would choose it."""

import pytest
import torch

from ssm_megatron.ops.backends.torch import products
from support.problems import ssd_problem

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def calls(monkeypatch):
    made, onednn = [], products._onednn
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(products, "_onednn", lambda *matrices: made.append(1) or onednn(*matrices))
    return made


STORED = {
    "by row": lambda matrices: matrices,
    "by column": lambda matrices: matrices.mT.contiguous().mT,
    "with gaps": lambda matrices: matrices.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize(("batch", "shared", "count"), [((), True, 1), ((3, 2), True, 1), ((3, 2), False, 6)])
def test_every_layout_gives_the_product(calls, batch, shared, count):
    left, right = torch.randn(*batch, 17, 5), torch.randn(*batch * (not shared), 5, 33)
    expected = (left.double() @ right.double()).float()
    for store_left in STORED.values():
        for store_right in STORED.values():
            torch.testing.assert_close(products.matmul(store_left(left), store_right(right)), expected)
    out = torch.empty_like(expected)
    assert products.matmul(left, right, out=out) is out
    torch.testing.assert_close(out, expected)
    assert len(calls) == 10 * count


def test_other_products_are_left_to_torch(calls, monkeypatch):
    left, right = torch.randn(2, 17, 5), torch.randn(5, 33)
    for pair in ((left.double(), right.double()), (left, right[:, 0]), (left, right[None]), (left[:, :1], right)):
        assert torch.equal(products.matmul(*pair), torch.matmul(*pair))
    assert products.matmul(left.to("meta"), right.to("meta")).shape == (2, 17, 33)
    assert products.matmul(left, right.clone().requires_grad_()).grad_fn is not None
    with torch.autocast("cpu"):
        assert products.matmul(left, right).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.matmul(left, right.T)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    products.matmul(left, right)
    assert not calls


def test_ssd(calls):
    ssd_problem(length=70, H=4, P=8, G=2, chunk_size=16).check(("torch", "cpu"))
    assert calls
