"""`Rope.project`: one kernel where the extension has one, and otherwise two steps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from ropekit import _core, _routes
from ropekit._arrays import DATA_TYPES, Array, empty_beside, index_of, is_torch, namespace
from ropekit._call import Call, replace
from ropekit._stages import Norm, Store, is_module

# q, k and v. With a store, the last two are None.
Results: TypeAlias = tuple[Array, Array, Array]


class Product(NamedTuple):
    """The matrix product of a projection."""

    x: Array
    weight: Array
    bias: Array
    q_heads: int
    k_heads: int

    def heads(self, head_dim: int) -> Results:
        """q, k and v, as views of the array library's own product."""
        x, weight, bias, q_heads, k_heads = self
        library, k_end = namespace(x, "x"), q_heads + k_heads
        if is_torch(x):
            qkv = library.nn.functional.linear(x, weight, bias)
            qkv = qkv.view(*x.shape[:-1], k_end + k_heads, head_dim)
            q, k, v = qkv.split_with_sizes((q_heads, k_heads, k_heads), -2)
        else:
            qkv = x @ weight.T if bias is None else x @ weight.T + bias
            qkv = qkv.astype(x.dtype, copy=False).reshape(*x.shape[:-1], k_end + k_heads, head_dim)
            q, k, v = library.split(qkv, (q_heads, k_end), -2)
        return q, k, v


class Projection(NamedTuple):
    """One call. ``where`` holds the arguments that give the positions."""

    rope: Any
    product: Product
    norm: Norm | None
    store: Store | None
    where: dict[str, Any]

    def layout(self) -> str:
        return "thd" if self.product.x.ndim == 2 else "bshd"

    def record(self) -> Call:
        """For the kernel, with x in the place of q."""
        x, _, _, q_heads, k_heads = self.product
        call = Call(x, layout=self.layout(), rope=self.rope, **self.where)
        norm = self.norm
        if norm is not None and (is_module(norm.q_weight) or is_module(norm.k_weight)):
            # A module is checked against the heads that it will normalise.
            empty = (0,) * (x.ndim - 1)
            q, k = (self._empty(empty, heads) for heads in (q_heads, k_heads))
            call = replace(call, {"q": q, "k": k})
        return replace(_routes.complete(call, None, None, norm, self.store), {"q": x, "k": None})

    def empty_results(self) -> Results:
        x, _, _, q_heads, k_heads = self.product
        q = self._empty(x.shape[:-1], q_heads)
        if self.store is not None:
            return q, None, None
        return q, self._empty(x.shape[:-1], k_heads), self._empty(x.shape[:-1], k_heads)

    def _empty(self, tokens: tuple[int, ...], heads: int) -> Array:
        x = self.product.x
        return empty_beside(x, "x", (*tokens, heads, self.rope.head_dim), x.dtype)


def checked(
    rope: Any, x: Array, weight: Array, bias: Array, heads: Any, norm: Any, store: Any, **where: Any
) -> Projection:
    """Refuses what the matrix product would refuse in other words, or would broadcast."""
    library = namespace(x, "x")
    if is_torch(x):
        x, weight, bias = _routes.torch_routes().projection.autocast(x, weight, bias)
    if x.ndim not in (2, 3):
        raise ValueError(
            "x must have shape [tokens, hidden] or [batch, sequence, hidden], "
            f"but has {list(x.shape)}"
        )
    if str(x.dtype).removeprefix("torch.") not in DATA_TYPES:
        raise TypeError(f"x must be float32, float16, bfloat16 or float64, but got {x.dtype}")
    if not isinstance(heads, (tuple, list)) or len(heads) != 2:
        raise TypeError(f"heads must be a pair, (q_heads, k_heads), but got {heads!r}")
    q_heads, k_heads = index_of(heads[0], "heads"), index_of(heads[1], "heads")
    if q_heads < 1 or k_heads < 1:
        raise ValueError(f"heads must be positive, but got {heads!r}")

    rows = (q_heads + 2 * k_heads) * rope.head_dim
    for name, array, shape in (("weight", weight, [rows, x.shape[-1]]), ("bias", bias, [rows])):
        if array is None and name == "bias":
            continue
        if namespace(array, name) is not library:
            raise TypeError(
                f"{name} must be a {library.__name__} array, as x is, "
                f"but got {type(array).__name__}"
            )
        if array.dtype != x.dtype:
            raise TypeError(f"{name} must have the type of x, {x.dtype}, but got {array.dtype}")
        if list(array.shape) != shape:
            raise ValueError(
                f"{name} must have shape {shape}, with (q_heads + 2 * k_heads) * head_dim rows, "
                f"but has {list(array.shape)}"
            )
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"norm must be a ropekit.Norm, but got {type(norm).__name__}")
    if store is not None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be a ropekit.Store, but got {type(store).__name__}")
        if store.v is not None:
            raise ValueError(
                "the store of a projection must have no v, since the projection makes it"
            )
        if store.v_cache is None:
            raise ValueError("the store of a projection must have a v_cache")
    return Projection(rope, Product(x, weight, bias, q_heads, k_heads), norm, store, where)


def can_fuse(projection: Projection) -> bool:
    if _takes_op(projection):
        raise RuntimeError("can_fuse needs the arrays' addresses, so ask outside compiled code")
    return _fused_record(projection) is not None


def project(projection: Projection) -> Results:
    if _takes_op(projection):
        return _routes.torch_routes().projection.project(projection)  # type: ignore[no-any-return]
    if (call := _fused_record(projection)) is not None:
        results = projection.empty_results()
        if _core.project(call, *projection.product[1:], results):
            return results
    return in_two_steps(projection)


def in_two_steps(projection: Projection) -> Results:
    rope, product, norm, store, where = projection
    q, k, v = product.heads(rope.head_dim)
    if store is not None:
        store = Store(
            store.k_cache, store.slots, v=v, v_cache=store.v_cache,
            k_scale=store.k_scale, v_scale=store.v_scale,
        )  # fmt: skip
    q, k = rope(q, k, layout=projection.layout(), norm=norm, store=store, **where)
    return (q, k, v) if store is None else (q, None, None)


def _takes_op(projection: Projection) -> bool:
    return is_torch(projection.product.x) and _routes.torch_routes().projection.takes_op(projection)


def _fused_record(projection: Projection) -> Call | None:
    x, weight, bias, _, _ = projection.product
    # A trace must not learn the token count, and a decode step should not pay for the question.
    if _routes.is_compiling() or not _routes.is_direct(x):
        return None
    if math.prod(x.shape[:-1]) < _core.MIN_FUSED_TOKENS:
        return None
    call = projection.record()
    is_direct = _routes.is_direct(weight, bias, *call)
    return call if is_direct and _core.project(call, *projection.product[1:], None) else None
