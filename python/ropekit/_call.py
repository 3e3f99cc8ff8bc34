"""The record of one call of `apply` or of a `Rope`, from the public function to the extension."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ropekit._arrays import Array

# The results for q and for k. The second is None without k.
Pair: TypeAlias = tuple[Array, Array]
# A number, or an array with one value or one per head.
Scale: TypeAlias = Any


class Call(NamedTuple):
    """The extension and the registered ops read these fields by name. None means "not given".

    Each field of Norm and Store is one here too. docs/architecture.md says how to add one.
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
    q_out_scale: Scale = None
    k_out_scale: Scale = None

    # Norm
    q_weight: Array = None
    k_weight: Array = None
    eps: float = 0.0
    weight_offset: float = 0.0
    kind: str = "rms"
    q_bias: Array = None
    k_bias: Array = None
    over: str | None = None
    after: bool = False
    q_without_weight: bool = False  # a weight of 1
    k_without_weight: bool = False
    # Round to the data's type where a model's own code does: between the normalised value and its
    # weight, and between the norm and the rotation. rounding="eager" needs the second.
    round_before_weight: bool = False
    round_between: bool = False

    # Store
    k_cache: Array = None
    slots: Array = None
    v: Array = None
    v_cache: Array = None
    k_scale: Scale = None
    v_scale: Scale = None


FIELDS = Call._fields
INDEX = {name: index for index, name in enumerate(FIELDS)}
DEFAULTS = tuple(Call(None))


def replace(call: Call, changes: dict[str, Any]) -> Call:
    """``call._replace(**changes)``, in a third of its time."""
    values: list[Any] = list(call)
    for name, value in changes.items():
        values[INDEX[name]] = value
    return Call(*values)
