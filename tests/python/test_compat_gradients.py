"""The vendors' functions record no gradient, and must not leave a wrong one."""

import pytest
import torch

from ropekit.compat import aiter, ascend, cambricon

COS, SIN, AT = torch.zeros(1, 4), torch.ones(1, 4), torch.zeros(2, 1, 1, dtype=torch.int32)
TABLES = COS[None, None], SIN[None, None]
WRITES = {
    "aiter": lambda x: aiter.rope_cached_fwd_inplace(x, *TABLES, 0, False, False),
    "aiter impl": lambda x: aiter.rope_cached_fwd_impl(x, 2 * x.detach(), *TABLES, 0, False, False),
    "ascend": lambda x: ascend.apply_rotary_pos_emb(x.detach().clone(), x, *TABLES),
    "muls": lambda x: ascend.muls(x, 3.0, out=x),
    "cambricon": lambda x: cambricon.apply_rotary(x, SIN, COS, None, None, False, False, False, 1),
    "glm": lambda x: cambricon.apply_glm6b_rotary(x, SIN[:, :2], COS[:, :2], AT, False),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_tensor_that_requires_a_gradient_is_refused(name):
    x = torch.ones(1, 1, 1, 4, requires_grad=True) * 1
    with pytest.raises(ValueError, match="records no gradient"):
        WRITES[name](x)
    assert (x == 1).all()
    with torch.no_grad():
        WRITES[name](x)
    assert not (x == 1).all()
