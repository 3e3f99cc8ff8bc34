"""The record of one call of `apply` or of a `Rope`, from the public function to the extension."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ropekit._arrays import Array

# The results for q and for k. The second is None without k.
Pair: TypeAlias = tuple[Array, Array]


class Call(NamedTuple):
    """The extension and the registered ops read these fields by name. None means "not given".

    A new option of Norm or Store is a field there and here, a line in src/bindings/calls.cpp, and
    one in _torch/schemas.py.
    """

    q: Array
    k: Array = None
    layout: str | None = None
    positions: Array = None
    offsets: Array = None  # or an int
    cu_seqlens: Array = None
    adjoint: bool = False
    inplace: bool = False

    # The angles come from a Rope,
    rope: Any = None
    seq_len: int | None = None
    # or else from tables.
    cos: Array = None
    sin: Array = None
    angles: Array = None
    pairing: str = "half"
    rotary_dim: int | None = None
    rotary_offset: int = 0
    blocks: int = 1
    rounding: str = "once"

    offset: int = 0  # adds to `offsets`, for routes on which that must be a tensor
    q_out: Array = None
    k_out: Array = None

    # Norm
    q_weight: Array = None
    k_weight: Array = None
    eps: float = 0.0
    weight_offset: float = 0.0
    over: str | None = None

    # Store
    k_cache: Array = None
    slots: Array = None
    v: Array = None
    v_cache: Array = None
    k_scale: float | None = None
    v_scale: float | None = None


FIELDS = Call._fields
INDEX = {name: index for index, name in enumerate(FIELDS)}
DEFAULTS = tuple(Call(None))


def replace(call: Call, changes: dict[str, Any]) -> Call:
    """``call._replace(**changes)``, in a third of its time."""
    values: list[Any] = list(call)
    for name, value in changes.items():
        values[INDEX[name]] = value
    return Call(*values)
