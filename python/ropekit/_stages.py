"""The steps that can be fused around a rotation, and the fields that each gives a `Call`."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from ropekit._arrays import Array, has_attribute, is_torch

# What a stored Norm or op means where it has no `over`: the weight's shape decides, and one of
# [heads, head_size] normalises across heads.
BY_SHAPE = "by_shape"


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm beside the rotation: ``normalised * (weight + weight_offset) + bias``.

    Args:
        q_weight, k_weight: Each is an array; or ``1`` for a norm without a weight; or a
            ``torch.nn.RMSNorm`` or ``torch.nn.LayerNorm``, whose kind, weight, bias and eps are
            read at each call. ``k_weight`` is given exactly when k is. A ``q_weight`` of None
            leaves q without a norm.
        eps: Required without a module.
        kind: ``"rms"``, or ``"layer"``, which first subtracts the mean.
        q_bias, k_bias: Shaped like the weights.
        over: ``"head"`` normalises each head, and is the default for a weight of ``[head_size]``
            and for ``1``. ``"heads"`` normalises a token's heads together, and is the default for
            one of ``[heads * head_size]``. A weight of ``[heads, head_size]`` must name one.
            ``"unrotated"`` normalises only each head's channels outside the window.
        after: The norm follows the rotation.
    """

    q_weight: Array | None
    k_weight: Array | None = None
    _: KW_ONLY
    eps: float | None = None
    weight_offset: float = 0.0
    kind: str = "rms"
    q_bias: Array | None = None
    k_bias: Array | None = None
    over: str | None = None
    after: bool = False

    def __post_init__(self) -> None:
        has_module = is_module(self.q_weight) or is_module(self.k_weight)
        if self.eps is None and not has_module:
            raise TypeError("Norm needs eps, unless its weights are torch.nn modules")
        if has_module and self.weight_offset != 0:
            raise ValueError(
                f"weight_offset must be 0 beside a torch.nn module, but got {self.weight_offset}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "over" not in state:
            shapes = [getattr(state[name], "shape", ()) for name in ("q_weight", "k_weight")]
            state = {**state, "over": BY_SHAPE if 2 in map(len, shapes) else None}
        vars(self).update(state)


@dataclass(frozen=True, eq=False)
class Store:
    """Also writes the rotated k, and v, to row ``slot % page_size`` of page ``slot // page_size``.

    Caches are ``[pages, page_size, heads, head_size]`` views in any data type or FP8, and hold
    ``value / scale``. A scale is a number, or an array on the data's device with one value or one
    per head. A negative slot marks padding: its token passes through and is not stored.
    """

    k_cache: Array
    slots: Array
    _: KW_ONLY
    v: Array | None = None
    v_cache: Array | None = None
    k_scale: float | Array | None = None
    v_scale: float | Array | None = None


# Each is also a field of a Call.
_NORM_FIELDS = tuple(field.name for field in fields(Norm))
_STORE_FIELDS = tuple(field.name for field in fields(Store))


def is_module(weight: object) -> bool:
    # Older releases of torch.compile can't trace hasattr on a tensor.
    return weight is not None and not is_torch(weight) and has_attribute(weight, "forward")


def _given(stage: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(stage, name) for name in names if getattr(stage, name) is not None}


def norm_fields(norm: Norm) -> dict[str, Any]:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a ropekit.Norm, but got {type(norm).__name__}")
    if norm.q_weight is None and norm.k_weight is None:
        raise TypeError("q_weight must be an array, 1 or a module, but got None without a k_weight")
    given = _given(norm, _NORM_FIELDS)
    for operand, weight in (("q", norm.q_weight), ("k", norm.k_weight)):
        if isinstance(weight, (int, float)) and not isinstance(weight, bool):
            if weight != 1:
                raise ValueError(f"{operand}_weight may be the number 1 only, but got {weight}")
            given.update({f"{operand}_weight": None, f"{operand}_without_weight": True})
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
    return _given(store, _STORE_FIELDS)


def _per_operand(value: Any, name: str, has_k: bool, what: str) -> dict[str, Any]:
    """The fields for an argument in the form of the result."""
    is_pair = isinstance(value, (tuple, list))
    if not has_k and not is_pair:
        return {f"q_{name}": value}
    if has_k and is_pair and len(value) == 2:
        return {f"q_{name}": value[0], f"k_{name}": value[1]}
    wanted = f"a pair of {what}s, for q and k" if has_k else f"one {what}, since k is omitted"
    got = f"a {type(value).__name__} of {len(value)}" if is_pair else type(value).__name__
    raise TypeError(f"{name} must be {wanted}, but got {got}")


def out_fields(out: Any, out_scale: Any, has_k: bool, inplace: bool) -> dict[str, Any]:
    if out is None:
        raise ValueError("out_scale needs out, which was not given")
    if inplace:
        raise ValueError("inplace=True and out cannot be given together")
    given = _per_operand(out, "out", has_k, "array")
    if has_k and (given["q_out"] is None or given["k_out"] is None):
        raise TypeError("out must be a pair of arrays, for q and k, but holds None")
    if out_scale is not None:
        given.update(_per_operand(out_scale, "out_scale", has_k, "scale"))
    return given
