"""Every private name of PyTorch that ropekit uses. The extension reads some of these too.

Those at the top only make eager calls fast. Where one is missing, a public function stands in, or
else every call takes the registered ops. Those in the functions below serve the ops. They are
looked up when they are used, so a missing one fails only the calls that need it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(path: str, default: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return default if found is None else found


def _assume_yes() -> bool:
    return True


transforms_active = _find("_C._are_functorch_transforms_active", _assume_yes)
any_autocast_enabled = _find("_C._is_any_autocast_enabled", _assume_yes)
_creation_meta = _find("_C._autograd._get_creation_meta")

# Each says whether something is active that has to see every operation.
INTERCEPTORS: tuple[Callable[[], Any], ...] = (
    _find("_C._len_torch_dispatch_stack", _assume_yes),
    functools.partial(torch.overrides.has_torch_function_unary, None),  # a function mode
    transforms_active,
    *([_find("_C._is_tracing", _assume_yes)] if hasattr(torch.jit, "trace") else []),
    *([_assume_yes] if _creation_meta is None else []),
)

# The current level of forward mode, which is negative outside it.
dual_level = functools.partial(getattr, forward_ad, "_current_level", 0)

# Inductor's allocators, which take sizes, strides and a type. None stands for torch.empty_like.
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
current_cuda_device = _find("_C._cuda_getDevice", torch.cuda.current_device)

# torch.autograd.Function without its rules for functorch, whose levels reach an op one at a time.
SingleLevelFunction: Any = _find("autograd.function._SingleLevelFunction", torch.autograd.Function)

# torch.compiler.disable, which imports the compiler only when the function is called.
without_compiler = _find("_disable_dynamo", lambda function: function)


def has_compiler() -> bool:
    """Whether the program has imported it, which takes a second."""
    return "torch._dynamo" in sys.modules


def _increment_each(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_inference():
            continue
        if _increment is None:  # any write in place moves the version, also an empty one
            tensor.detach()[None][:0].zero_()
        else:
            _increment(tensor)


_increment = _find("_C._increment_version")
# Before 2.5 it takes one tensor, and refuses an inference tensor.
_takes_many = _increment is not None and torch.__version__ >= (2, 5)  # type: ignore[operator]
increment_versions = _increment if _takes_many else _increment_each


def version_of(tensor: Tensor) -> int:
    return int(tensor._version)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_writable_view(view: Tensor) -> bool:
    """Without the private name, autograd itself refuses the write when it comes."""
    return _creation_meta is None or bool(_creation_meta(view).name == "DEFAULT")


_traces_transforms_active = torch.__version__ >= (2, 5)  # type: ignore[operator]


def may_have_tangents() -> bool:
    can_ask = _traces_transforms_active or not torch.compiler.is_dynamo_compiling()
    return bool(dual_level() >= 0 or (can_ask and transforms_active()))


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether it comes from torch.autograd's own vectorize=True or is_grads_batched=True."""
    is_batched = _find("_C._functorch.is_legacy_batchedtensor")
    return is_batched is not None and is_batched(tensor)


def below_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


@contextlib.contextmanager
def single_level_function() -> Iterator[Callable[[], Any]]:
    """Lets an op's kernel apply a function under functorch, and with forward mode off.

    It yields a context manager that restores forward mode, for the outer levels.
    """
    from torch._functorch.utils import enable_single_level_autograd_function

    restore = functools.partial(forward_ad._set_fwd_grad_enabled, torch._C._is_fwd_grad_enabled())
    with enable_single_level_autograd_function(), forward_ad._set_fwd_grad_enabled(False):
        yield restore


def untraced() -> Any:
    """A context manager that hides operations from make_fx."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def example_value(size: Any) -> int:
    """A size's value in the example inputs, without a guard if it is symbolic."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if value is None else int(value)  # a size that depends on the data has none


@functools.cache
def teach_inductor_storage_offsets() -> None:
    """Inductor has no rule for a symbolic storage offset, and takes it for 0.

    An op that writes to a view such as ``cache[1]`` would then write to ``cache[0]``.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def offset_of(tensor: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, offset_of)


def would_misplace_write(value: Any) -> bool:
    """Whether this is a traced view of an input that does not start its storage.

    The compiler would count that input's offset twice when an op writes to the view.
    """
    if type(value).__name__ != "FunctionalTensor" or value._base is None:
        return False
    return bool(value._base.storage_offset() != 0)
