"""Calls on DTensors. Each rank rotates its own shard, at that shard's global positions.

The rules are applied around the ops, since an op's sharding rule can't give each rank its own
offset. Plain tensors beside a DTensor count as replicated. torch.compile traces this file.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ropekit._arrays import Array
from ropekit._call import Call, Pair, replace
from ropekit._torch import op_autograd, routes
from ropekit._torch.operands import (
    has_norm,
    has_tables_per_head,
    head_size,
    narrowed,
    norm_parameters,
    norm_size,
    operands_of,
    spans_heads,
    table_of,
)
from ropekit._torch.schemas import INPUTS

try:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
except ImportError:  # before PyTorch 2.5
    from torch.distributed._tensor import (  # type: ignore[attr-defined]
        DTensor,
        Partial,
        Replicate,
        Shard,
    )


# A letter for each dimension. Packed tokens count as one sequence, and the last dimension of "bsd"
# as its heads.
_DIM_NAMES = {"bshd": "bshd", "sbhd": "sbhd", "bhsd": "bhsd", "htd": "hsd", "bsd": "bsh"}


def rotate(call: Call) -> Pair:
    _check(call)
    cuts = [_cuts(narrowed(call, [name])) for name in operands_of(call)]
    if call.k is None or cuts[0] == cuts[1]:
        return _rotate_alike(call, cuts[0])
    return (
        _rotate_alike(narrowed(call, ["q"]), cuts[0])[0],
        _rotate_alike(narrowed(call, ["k"]), cuts[1])[0],
    )


def _check(call: Call) -> None:
    """What the extension can't check, since it sees only shards."""
    for name, data in (("q", call.q), ("k", call.k)):
        if data is None:
            continue
        if not isinstance(data, DTensor):
            raise TypeError(f"{name} must be a DTensor when another argument is, but is plain")
        if data.dim() not in (3, 4):
            raise ValueError(f"{name} must have 3 or 4 dimensions, but has shape {data.shape}")
        if has_tables_per_head(call) and call.layout != "bsd":
            table, heads = table_of(call), data.shape[_dim_names(call).index("h")]
            if table.shape[2] != heads:
                raise ValueError(
                    f"a table per head must have the {heads} heads of {name}, but has {table.shape}"
                )
    if (has_norm(call) or has_norm(call, "k")) and has_norm(call, "k") != (call.k is not None):
        raise ValueError("k_weight must be given exactly when k is")
    if call.q_bias is not None and not has_norm(call):
        raise ValueError("q_bias needs q_weight, which was not given")
    for name in INPUTS:
        tensor = getattr(call, name)
        if isinstance(tensor, DTensor) and tensor.device_mesh != _mesh_of(call):
            raise ValueError(f"{name} must be on the mesh of q, but is on {tensor.device_mesh}")
    if call.k is not None and _tokens(call, call.k) != _tokens(call, call.q):
        raise ValueError(
            f"k must have the tokens of q, {call.q.shape}, but has shape {call.k.shape}"
        )


def _mesh_of(call: Call) -> Any:
    return call.q.device_mesh


def _dim_names(call: Call) -> str:
    """Those of q. The extension refuses a layout that doesn't suit it."""
    names = _DIM_NAMES.get(call.layout or "thd", "shd")
    return names if len(names) == call.q.dim() else "bshd"[-call.q.dim() :]


def _tokens(call: Call, data: Tensor) -> list[int]:
    return [data.shape[dim] for dim, name in enumerate(_dim_names(call)) if name in "bs"]


def _cuts(call: Call) -> list[str]:
    """For each dimension of the mesh, the letter of the dimension of q that stays cut, or "-"."""
    # Subclasses of Shard order their pieces in other ways.
    names = [_dim_names(call)[p.dim] if type(p) is Shard else "-" for p in call.q.placements]
    pieces = 1
    for mesh_dim, name in enumerate(names):
        pieces *= _mesh_of(call).size(mesh_dim) if name == "h" else 1
    independent = "bsh" if _heads_are_independent(call, pieces) else "bs"
    return [name if name in independent else "-" for name in names]


def _heads_are_independent(call: Call, pieces: int) -> bool:
    """Whether each rank can work alone when the heads are cut into this many pieces."""
    size, heads = head_size(call, call.q), call.q.shape[_dim_names(call).index("h")]
    if call.layout == "bsd":
        if heads % (size * pieces) != 0:
            return False
        heads //= size
    if spans_heads(call):
        return False
    size = norm_size(call, call.q)
    shapes = [(size,), (heads, size), *([(heads * size,)] if heads % pieces == 0 else [])]
    return all(tuple(tensor.shape) in shapes for tensor in norm_parameters(call))


def _weight_dims(call: Call, weight: Array, data: Array) -> str:
    """A weight or a bias per head is cut as the heads are."""
    if weight is None or weight.shape == (norm_size(call, data),):
        return ""
    return "h" if weight.dim() == 1 else "h."


def _placements(cuts: list[str], dim_names: str) -> list[Any]:
    return [Shard(dim_names.index(cut)) if cut in dim_names else Replicate() for cut in cuts]


def _local(call: Call, cuts: list[str], name: str, tensor: Any, dim_names: str) -> Array:
    """This rank's part of a tensor whose last dimensions have these letters."""
    if tensor is None or (tensor.dim() == 0 and not isinstance(tensor, DTensor)):
        return tensor
    letters = ("." * tensor.dim() + dim_names)[len(dim_names) :]
    for dim, letter in enumerate(letters):
        wanted = call.q.shape[_dim_names(call).index(letter)] if letter in "bs" else None
        if wanted is None or tensor.shape[dim] == wanted:
            continue
        if tensor.shape[dim] != 1:
            raise ValueError(
                f"{name} must fit the global shape of q, {call.q.shape}, but has {tensor.shape}"
            )
        letters = letters.replace(letter, ".")

    mesh = _mesh_of(call)
    if not isinstance(tensor, DTensor):
        if tensor.device.type != mesh.device_type:
            raise ValueError(
                f"{name} must be on the device of q, {call.q.device}, but is on {tensor.device}"
            )
        tensor = DTensor.from_local(tensor, mesh, [Replicate() for _ in cuts], run_check=False)
    placements = _placements(cuts, letters)
    # Where the data is cut and this tensor is whole, each rank holds a term of its gradient.
    grad_placements = [
        Partial() if cut != "-" and cut not in letters else placement
        for cut, placement in zip(cuts, placements, strict=True)
    ]
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(mesh, placements)
    return tensor.to_local(grad_placements=grad_placements)


def _first_token(call: Call, cuts: list[str]) -> int:
    """Where this rank's shard starts along the sequence. DTensor cuts as torch.chunk does."""
    mesh, first, length = _mesh_of(call), 0, call.q.shape[_dim_names(call).index("s")]
    for mesh_dim, cut in enumerate(cuts):
        if cut == "s":
            chunk = (length + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
            skipped = min(mesh.get_coordinate()[mesh_dim] * chunk, length)
            first, length = first + skipped, min(chunk, length - skipped)
    return first


def _rows_follow_tokens(call: Call) -> bool:
    """Whether the tables hold a row per token and are cut along them, as the data may be."""
    table = table_of(call)
    if not isinstance(table, DTensor) or table.dim() < 2 or call.offset != 0:
        return False
    if call.positions is not None or call.offsets is not None or call.cu_seqlens is not None:
        return False
    rows = 0 if table.dim() == 2 else 1
    is_cut = any(placement.is_shard(rows) for placement in table.placements)
    return is_cut and table.shape[rows] == call.q.shape[_dim_names(call).index("s")]


def _local_call(call: Call, cuts: list[str]) -> Call:
    data = _dim_names(call)
    tokens = data.replace("h", "").replace("d", "")
    batch = "b" if "b" in data else "."
    rows_follow = _rows_follow_tokens(call)
    table = batch + ("s" if rows_follow else ".") + ("h." if has_tables_per_head(call) else ".")
    k = call.q if call.k is None else call.k
    positions = "s" if call.positions is not None and call.positions.dim() == 1 else tokens
    offsets = batch if call.positions is None else tokens
    dim_names = {
        "q": data,
        "k": data,
        "q_weight": _weight_dims(call, call.q_weight, call.q),
        "k_weight": _weight_dims(call, call.k_weight, k),
        "q_bias": _weight_dims(call, call.q_bias, call.q),
        "k_bias": _weight_dims(call, call.k_bias, k),
        "cos": table,
        "sin": table,
        "angles": table,
        "positions": positions,
        "offsets": offsets,
        "cu_seqlens": "",
    }
    local = replace(
        call,
        {name: _local(call, cuts, name, getattr(call, name), dim_names[name]) for name in INPUTS},
    )

    if "s" not in cuts or rows_follow:
        return local
    first = _first_token(call, cuts)
    if call.cu_seqlens is not None:
        return _cut_sequences(local, first, call.q.shape[data.index("s")])
    return replace(local, {"offset": call.offset + first}) if call.positions is None else local


def _cut_sequences(local: Call, first: int, total: int) -> Call:
    """Keeps every sequence, so that each keeps its table. Those of other ranks become empty."""
    whole = local.cu_seqlens
    boundaries = (whole - first).clamp(0, local.q.shape[_dim_names(local).index("s")])
    # Bad values stay as they are, for the kernel to report.
    boundaries = torch.where((whole < 0) | (whole > total), whole, boundaries)
    local = replace(local, {"cu_seqlens": torch.cat((whole[:1], boundaries[1:]))})
    if local.positions is not None:
        return local
    skipped = (first - whole[:-1]).clamp(min=0)
    if local.offsets is not None and local.offsets.shape not in ((), skipped.shape):
        return local  # which the extension refuses
    return replace(
        local, {"offsets": skipped if local.offsets is None else skipped + local.offsets}
    )


def _global(local: Tensor, like: Any, placements: list[Any]) -> Tensor:
    mesh = like.device_mesh
    pieces = [1] * like.dim()
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            pieces[placement.dim] *= mesh.size(mesh_dim)
    if all(like.shape[dim] % count == 0 for dim, count in enumerate(pieces)):
        return DTensor.from_local(local, mesh, placements, run_check=False)
    # Uneven shards don't reveal the whole shape.
    stride = torch.empty_like(
        torch.empty_strided(like.shape, like.stride(), device="meta")
    ).stride()
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=like.shape, stride=stride
    )


def _rotate_alike(call: Call, cuts: list[str]) -> Pair:
    local = _local_call(call, cuts)
    placements = _placements(cuts, _dim_names(call))
    given: list[Any] = [call.q] if call.k is None else [call.q, call.k]
    if not call.inplace:
        shards = routes.rotate(local)
        results = [_global(shards[index], data, placements) for index, data in enumerate(given)]
        return results[0], None if call.k is None else results[1]

    for data in given:
        if list(data.placements) != placements:
            raise ValueError(
                f"inplace=True needs shards that can be rotated alone, but got {data.placements}"
            )
    if routes.route_of(local) == routes.DIRECT:
        with op_autograd.writing(call.q, call.k):
            routes.rotate(local)
    else:
        shards = routes.rotate(op_autograd.out_of_place(local))
        for index, data in enumerate(given):
            data.copy_(_global(shards[index], data, placements))
    return call.q, call.k
