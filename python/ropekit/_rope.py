"""Rotation without a table."""

from __future__ import annotations

from typing import Any

from ropekit import _core, _project, _routes
from ropekit._arrays import Array
from ropekit._rope_settings import RopeSettings
from ropekit._stages import Norm, Store


class Rope(RopeSettings):
    __doc__ = RopeSettings.__doc__

    # Setting `theta` must fail, rather than do nothing. torch.compile can't always read __slots__.
    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Rope and not name.startswith("_"):
            raise AttributeError(f"a Rope is immutable, so {name} can't be set; make a new one")
        super().__setattr__(name, value)

    def __call__(
        self,
        q: Array,
        k: Array | None = None,
        *,
        seq_len: int | None = None,
        layout: str | None = None,
        positions: Array | None = None,
        offsets: int | Array | None = None,
        cu_seqlens: Array | None = None,
        adjoint: bool = False,
        inplace: bool = False,
        out: Array | tuple[Array, Array] | None = None,
        out_scale: float | Array | tuple[Any, Any] | None = None,
        norm: Norm | None = None,
        store: Store | None = None,
    ) -> Any:
        """Rotates q, and k if given, by exact angles that the kernel finds from the positions.

        ``seq_len`` is the whole sequence's length, which dynamic NTK and LongRoPE require.
        Positions may be negative or fractional. With axes they are ``[axes or 1, tokens...]``.
        The other arguments and the result are those of `ropekit.apply`.
        """
        run = _routes.traced_call if _routes.is_compiling() else _core.call
        # After the first four, these are the leading fields of a `Call`.
        return run(
            out, out_scale, norm, store,
            q, k, layout, positions, offsets, cu_seqlens, adjoint, inplace, self, seq_len,
        )  # fmt: skip

    def project(
        self,
        x: Array,
        weight: Array,
        *,
        heads: tuple[int, int],
        bias: Array | None = None,
        positions: Array | None = None,
        offsets: int | Array | None = None,
        cu_seqlens: Array | None = None,
        seq_len: int | None = None,
        norm: Norm | None = None,
        store: Store | None = None,
    ) -> tuple[Array, Array, Array]:
        """``(q, k, v)`` from the QKV projection of x, with q and k normalised and rotated.

        On Hopper this is one kernel where that is faster. Otherwise it is the array library's
        matrix product and then a call of this Rope, whose other arguments it takes.

        Args:
            x: ``[tokens, hidden]`` or ``[batch, sequence, hidden]``. The results have those token
                dimensions, and then ``[heads, head_dim]``.
            weight: ``[(q_heads + 2 * k_heads) * head_dim, hidden]``, in the order q, k, v.
            heads: ``(q_heads, k_heads)``.
            bias: One value for each row of ``weight``.
            store: Has a ``v_cache`` and no ``v``. k and v then go only to the caches, and come
                back as None.
        """
        projection = _project.checked(
            self, x, weight, bias, heads, norm, store,
            positions=positions, offsets=offsets, cu_seqlens=cu_seqlens, seq_len=seq_len,
        )  # fmt: skip
        return _project.project(projection)

    def can_fuse(
        self,
        x: Array,
        weight: Array,
        *,
        heads: tuple[int, int],
        bias: Array | None = None,
        positions: Array | None = None,
        offsets: int | Array | None = None,
        cu_seqlens: Array | None = None,
        seq_len: int | None = None,
        norm: Norm | None = None,
        store: Store | None = None,
    ) -> bool:
        """Whether `project` with these arguments would be one kernel. Nothing is computed."""
        projection = _project.checked(
            self, x, weight, bias, heads, norm, store,
            positions=positions, offsets=offsets, cu_seqlens=cu_seqlens, seq_len=seq_len,
        )  # fmt: skip
        return _project.can_fuse(projection)

    def tables(
        self, positions: Array, *, dtype: Any = None, seq_len: int | None = None
    ) -> tuple[Array, Array]:
        """``(cos, sin)`` at ``positions``, one value per pair, amplitude included.

        They are of the kind of ``positions`` and on its device, in float32 by default.
        """
        dtype = "float32" if dtype is None else dtype
        cos, sin = _routes.routes_for((positions,)).tables(self, positions, dtype, seq_len)
        return cos, sin

    def shift(
        self, k_cache: Array, slots: Array, delta: int | Array, *, seq_len: int | None = None
    ) -> None:
        """Moves the cached keys in ``slots`` by ``delta`` positions, on every axis, in place.

        ``k_cache`` is ``[pages, page_size, heads, head_size]``, in any data type or FP8. Negative
        slots are skipped. ``delta`` is an int or one per slot. A slot that repeats moves once, and
        two different deltas for it are an error. The amplitude is not applied again.
        """
        _routes.routes_for((k_cache, slots, delta)).shift(self, k_cache, slots, delta, seq_len)
