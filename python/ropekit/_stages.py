"""The steps that can be fused around a rotation."""

from dataclasses import KW_ONLY, dataclass

from ropekit._arrays import Array


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm of each whole head before the rotation, times ``weight + weight_offset``.

    A weight of ``head_size`` values normalises each head. One of ``heads * head_size`` normalises
    across heads. ``k_weight`` is given exactly when k is.
    """

    q_weight: Array
    k_weight: Array | None = None
    _: KW_ONLY
    eps: float
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Store:
    """Also writes the rotated k, and v, to row ``slot % page_size`` of page ``slot // page_size``.

    Caches are ``[pages, page_size, heads, head_size]`` views in any data type or FP8, and hold
    ``value / scale``. A negative slot marks padding: its token passes through and is not stored.
    """

    k_cache: Array
    slots: Array
    _: KW_ONLY
    v: Array | None = None
    v_cache: Array | None = None
    k_scale: float | None = None
    v_scale: float | None = None
