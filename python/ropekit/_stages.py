"""The steps that can be fused around a rotation, and the fields that each gives a `Call`."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from ropekit._arrays import Array, is_torch

# What a stored Norm or op means where it has no `over`: the weight's shape decides, and one of
# [heads, head_size] normalises across heads.
BY_SHAPE = "by_shape"


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm before the rotation, times ``weight + weight_offset``.

    Args:
        q_weight, k_weight: Arrays, or ``torch.nn.RMSNorm`` modules, whose weight and eps are read
            at each call. ``k_weight`` is given exactly when k is.
        eps: Required beside an array.
        over: ``"head"`` normalises each head, and is the default for a weight of ``[head_size]``.
            ``"heads"`` normalises a token's heads together, and is the default for one of
            ``[heads * head_size]``. A weight of ``[heads, head_size]`` must name one.
    """

    q_weight: Array
    k_weight: Array | None = None
    _: KW_ONLY
    eps: float | None = None
    weight_offset: float = 0.0
    over: str | None = None

    def __post_init__(self) -> None:
        if self.eps is None and not is_module(self.q_weight):
            raise TypeError("Norm needs eps, unless its weights are torch.nn.RMSNorm modules")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "over" not in state:
            shapes = [getattr(state[name], "shape", ()) for name in ("q_weight", "k_weight")]
            state = {**state, "over": BY_SHAPE if 2 in map(len, shapes) else None}
        vars(self).update(state)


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


# Each is also a field of a Call.
_NORM_FIELDS = tuple(field.name for field in fields(Norm))
_STORE_FIELDS = tuple(field.name for field in fields(Store))


def is_module(weight: object) -> bool:
    # Older releases of torch.compile can't trace hasattr on a tensor.
    return weight is not None and not is_torch(weight) and hasattr(weight, "forward")


def norm_fields(norm: Norm) -> dict[str, Any]:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a ropekit.Norm, but got {type(norm).__name__}")
    if norm.q_weight is None:
        raise TypeError("q_weight must be an array or a torch.nn.RMSNorm, but got None")
    given = {name: getattr(norm, name) for name in _NORM_FIELDS}
    return {**given, **flat_weights(norm)} if norm.over == BY_SHAPE else given


def flat_weights(norm: Any) -> dict[str, Any]:
    """The fields that give BY_SHAPE its meaning, for a Norm or a Call."""
    return {
        "q_weight": None if norm.q_weight is None else norm.q_weight.reshape(-1),
        "k_weight": None if norm.k_weight is None else norm.k_weight.reshape(-1),
        "over": None,
    }


def store_fields(store: Store) -> dict[str, Any]:
    if not isinstance(store, Store):
        raise TypeError(f"store must be a ropekit.Store, but got {type(store).__name__}")
    if store.k_cache is None:
        raise TypeError("k_cache must be an array, but got None")
    return {name: getattr(store, name) for name in _STORE_FIELDS}


def out_fields(out: Any, has_k: bool, inplace: bool) -> dict[str, Any]:
    if inplace:
        raise ValueError("inplace=True and out cannot be given together")
    is_pair = isinstance(out, (tuple, list))
    if not has_k and not is_pair:
        return {"q_out": out}
    if has_k and is_pair and len(out) == 2 and out[0] is not None and out[1] is not None:
        return {"q_out": out[0], "k_out": out[1]}
    wanted = "a pair of arrays, for q and k" if has_k else "one array, since k is omitted"
    got = f"a {type(out).__name__} of {len(out)}" if is_pair else type(out).__name__
    raise TypeError(f"out must be {wanted}, but got {got}")
