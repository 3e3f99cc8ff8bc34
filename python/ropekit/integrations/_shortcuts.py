"""Repeats an eager step that has run before, from what `_steps` worked out then.

Small models and decode are bound by the host, and there every layer repeats the same few steps.
Each key holds all that the general path read, so a shortcut decides nothing by itself.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ropekit import _core
from ropekit._call import INDEX, Call
from ropekit.integrations._deferred import Deferred
from ropekit.integrations._launch import Piece, call_of, can_share_a_call, check_version
from ropekit.integrations._norm import Norm, has_hooks, known_reads
from ropekit.integrations._reads import first_change
from ropekit.integrations._report import running
from ropekit.integrations._rotation import Rotation
from ropekit.integrations._trial import autocast_type

_MAX_KEYS = 4096
_new = tuple.__new__  # several times as fast as a NamedTuple's own constructor
_norms: dict[Any, Any] = {}
_rotations: dict[Any, Any] = {}
_COS, _SIN = INDEX["cos"], INDEX["sin"]
_OPERANDS = [(INDEX[name], INDEX[f"{name}_weight"], INDEX[f"{name}_bias"]) for name in "qk"]


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) == _MAX_KEYS:
        known.clear()
    known[key] = value


def norm(name: str, module: Any, x: Tensor, widens: bool) -> tuple[Deferred | None, Any]:
    """The deferred norm of a plain tensor; or else None, and a key for `remember_norm`."""
    reads = known_reads.get(type(module))
    if reads is None or reads.obstacle or has_hooks(module) or first_change(reads.watched):
        return None, None
    own = module.__dict__
    if not own.keys().isdisjoint(reads.methods):
        return None, None
    parameters = own["_parameters"]
    parts = [reads, widens, x.shape, x.dtype, x.device, autocast_type(x.is_cuda)]
    for field in reads.fields:
        if field in own:
            parts.append(own[field])
        elif field not in parameters:
            return None, None
        else:
            value = parameters[field]
            parts.append(
                None if value is None else (type(value), value.shape, value.dtype, value.device)
            )
    key = tuple(parts)
    try:
        known = _norms.get(key)
    except TypeError:  # a setting is a list
        return None, None
    if known is None:
        return None, key
    formula, span = known
    found = _new(Norm, (formula, parameters.get(formula[4]), parameters.get(formula[5]), name))
    version = None if x.is_inference() else x._version
    piece = _new(Piece, (x, version, found, span, None, 0, False, False))
    return Deferred((piece,), parts[2], formula.dtype), None


def remember_norm(key: Any, module: Any, piece: Piece) -> None:
    found: Any = piece.norm
    formula, parameters = found.formula, module._parameters
    is_own = found.weight is parameters.get(formula.weight)
    is_own = is_own and found.bias is parameters.get(formula.bias)
    # Whether a wider result can be rounded like this depends on who traces the call.
    if is_own and (formula.dtype == piece.raw.dtype or not formula.round_before_weight):
        _remember(_norms, key, (formula, piece.span))


def rotate(
    rotation: Rotation, is_exact: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """The result of ``f(q, k, cos, sin)`` or ``f(x, cos, sin)``; or else None, and a key."""
    if len(args) not in (3, 4) or first_change(rotation.reads.watched):
        return None, None
    *data, cos, sin = args
    if type(cos) is not Tensor or type(sin) is not Tensor:
        return None, None
    parts: list[Any] = [rotation, is_exact, autocast_type(cos.is_cuda), *kwargs.items()]
    parts += cos.shape, cos.dtype, cos.device, sin.shape, sin.dtype, sin.device
    for x in data:
        if type(x) is Tensor:
            parts += x.shape, x.dtype, x.device
        elif type(x) is Deferred and len(x.pieces) == 1 and x.is_pending():
            raw, _, found, span, turn = x.pieces[0][:5]
            if turn is not None or found is None or type(raw) is not Tensor:
                return None, None
            parts += x.shape, x.dtype, raw.device, raw.dtype, found[0], found[3], span
        else:
            return None, None
    key = tuple(parts)
    try:
        known = _rotations.get(key)
    except TypeError:
        return None, None
    if known is None:
        return None, key

    fields, steps = known[0].copy(), known[1]
    fields[_COS], fields[_SIN] = cos, sin
    for x, (own, weight, bias) in zip(data, _OPERANDS, strict=False):
        if type(x) is Tensor:
            fields[own] = x
        else:
            piece = x.pieces[0]
            check_version(piece)
            fields[own], fields[weight], fields[bias] = piece[0], piece[2][1], piece[2][2]
    running.log.update(steps)
    results = _core.dispatch(_new(Call, fields))
    return results if len(data) == 2 else results[0], None


def remember_rotation(key: Any, args: tuple[Any, ...], result: Any) -> None:
    """Keeps the call that computes this deferred result, if it takes the arguments as they are."""
    values = result if isinstance(result, tuple) else (result,)
    if len(values) != len(args) - 2 or any(len(value.pieces) != 1 for value in values):
        return
    pieces = [value.pieces[0] for value in values]
    if pieces[0].raw.dtype != values[0].dtype or (pieces[1:] and not can_share_a_call(*pieces)):
        return
    for x, piece in zip(args, pieces, strict=False):
        if isinstance(x, Deferred) and piece.norm is None:  # the norm had to run by itself
            return
    outer, running.log = running.log, {}
    call = call_of(*pieces)
    steps, running.log = running.log, outer
    if call.q is pieces[0].raw and call.cos is args[-2] and call.sin is args[-1]:
        fields = [None if isinstance(value, Tensor) else value for value in call]
        _remember(_rotations, key, (fields, steps))
