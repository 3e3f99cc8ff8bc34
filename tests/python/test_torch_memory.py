"""Tensors that have no memory to use, and writes that Ctrl-C interrupts."""

import _thread
import functools
import signal

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch_cases import assert_same, randn, rotate_half

import ropekit
from ropekit import _core
from ropekit.compat import _calls, ascend

ROPE = ropekit.Rope(8)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


USES = {
    "q": lambda x, good, at: ROPE(freed(x), positions=at),
    "k": lambda x, good, at: ROPE(good * 1, freed(x), positions=at, inplace=True),
    "q_out": lambda x, good, at: ROPE(good, positions=at, out=freed(x)),
    "angles": lambda x, good, at: ropekit.apply(good, angles=freed(x[:, 0]), positions=at),
    "k_cache": lambda x, good, at: ROPE(good, good, store=ropekit.Store(freed(x[None]), at)),
    "shift": lambda x, good, at: ROPE.shift(freed(x[None]), at, 1),
    "vendor": lambda x, good, at: ascend.muls(freed(x), 2.0),
}


@pytest.mark.parametrize("start", [0, 1000])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("use", USES)
def test_freed_storage_is_refused(use, grad, start, device):
    x = torch.ones(start + 3, 2, 8, device=device)[start:]
    good = torch.ones(3, 2, 8, device=device, requires_grad=grad)
    with pytest.raises(ValueError, match="has no memory, since its storage was freed"):
        USES[use](x, good, torch.arange(3, device=device))


def test_freed_storage_is_refused_in_the_ops_and_in_the_backward_pass(device):
    x, at = freed(torch.ones(9, 2, 8, device=device)[6:]), torch.arange(9, device=device)
    with torch.device(device), pytest.raises(ValueError, match=r"^q has no memory"):
        ROPE(x, layout="thd")
    y = ROPE(randn(3, 2, 8, device=device, grad=True), positions=at[6:])
    at.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^positions has no memory"):
        y.sum().backward()


class Wrapper(torch.Tensor):
    """Like a DTensor, it has sizes and an offset, and no memory."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3, 8), (8, 1), storage_offset=4096),
        lambda: FakeTensorMode().from_tensor(torch.ones(1003, 8)[1000:]),
        lambda: torch.ones(1003, 8, device="meta")[1000:],
        lambda: torch._efficientzerotensor(1003, 8)[1000:],
    ],
    ids=["wrapper", "fake", "meta", "zero"],
)
def test_the_extension_refuses_a_slice_of_a_tensor_without_memory(make):
    with pytest.raises(TypeError, match=r"^x must be a dense tensor with memory of its own"):
        _core.ascend_muls(_core.direct_views(()), (torch.ones(3, 8), make(), 2.0), 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_jagged_tensor_is_refused_by_name(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 2, 8), torch.ones(3, 2, 8)], layout=layout)
    with pytest.raises(TypeError, match=r"^q is a jagged or nested tensor.*cu_seqlens"):
        ROPE(x, layout="bshd")


def test_tensors_are_read_without_dlpacks_exchange_api(device):
    """As all are in older releases of PyTorch."""

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x, at = randn(3, 4, 8, device=device, dtype=torch.float32)[:, 1:3], torch.arange(3).to(device)
    cache = torch.zeros(1, 3, 2, 8, device=device, dtype=torch.float8_e4m3fn)
    older = x.as_subclass(Older)
    found, _ = ROPE(older, older, store=ropekit.Store(cache.as_subclass(Older), at))
    torch.testing.assert_close(found.as_subclass(torch.Tensor), rotate_half(x, at))
    torch.testing.assert_close(cache[0].float(), rotate_half(x, at), rtol=2**-4, atol=2**-10)


def with_ctrl_c(function):
    """Python sees the signal as soon as `function` returns, as when it comes during a kernel."""
    return lambda *arguments: list(
        map(
            functools.partial.__call__,
            (functools.partial(function, *arguments), functools.partial(_thread.interrupt_main)),
        )
    )


@pytest.fixture
def interrupt(monkeypatch):
    for name in ("call", "rotate", "shift"):
        monkeypatch.setattr(_core, name, with_ctrl_c(getattr(_core, name)))
    monkeypatch.setitem(_calls._KERNELS, "ascend_muls", with_ctrl_c(_core.ascend_muls))
    # A process that runs in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield monkeypatch
    signal.signal(signal.SIGINT, previous)


WRITES = {
    "in place": lambda x, at: ROPE(x[0], positions=at, inplace=True),
    "out": lambda x, at: ROPE(x[0] * 1, positions=at, out=x[0]),
    "store": lambda x, at: ROPE(x[0] * 1, x[0] * 1, store=ropekit.Store(x, at)),
    "shift": lambda x, at: ROPE.shift(x, at, 1),
    "vendor": lambda x, at: ascend.muls(x, 2.0, out=x),
}


@pytest.mark.parametrize(
    ("write", "in_mode"),
    [(name, False) for name in WRITES] + [(name, True) for name in WRITES if name != "vendor"],
)
def test_autograd_notices_an_interrupted_write(write, in_mode, device, interrupt):
    x = randn(1, 3, 2, 8, device=device, dtype=torch.float32)
    before = x.clone()
    weight = torch.ones(8, device=device, requires_grad=True)
    loss = (weight * x).sum()
    with torch.device(device) if in_mode else torch.enable_grad(), pytest.raises(KeyboardInterrupt):
        WRITES[write](x, torch.arange(3, device=device))
    assert not torch.equal(x, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("side", [0, 1])
def test_an_interrupted_write_leaves_no_history_that_lacks_it(side, device, interrupt):
    x = randn(3, 2, 8, device=device, grad=True)
    data = x * 2, (x * 3)[:, :1]
    with pytest.raises(KeyboardInterrupt):
        ROPE(*data, layout="thd", inplace=True)
    interrupt.undo()
    assert_same(data[0], rotate_half(x * 2, torch.arange(3, device=device)))
    with pytest.raises(RuntimeError, match=r"inplace operation .* interrupted"):
        data[side].sum().backward()
