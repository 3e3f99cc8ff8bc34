"""The arguments of the ops that take a `Call`. Each has the name of one of its fields.

Exported programs hold these schemas, so a schema changes only by a new line in _ADDED.
torch.compile traces `checked` and `Signature.arguments_of`.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ropekit._call import FIELDS, Call, replace
from ropekit._rope_settings import RopeSettings
from ropekit._stages import BY_SHAPE, flat_weights
from ropekit._torch import arguments
from ropekit._torch.operands import without_tables

_AFTER_Q = (
    "Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? angles, "
    "Tensor? positions, Tensor? offsets, Tensor? cu_seqlens, SymInt offset, SymInt? seq_len, "
    "str? layout, bool adjoint, float eps, float weight_offset, str? rope, str pairing, "
    "SymInt? rotary_dim, SymInt rotary_offset, int blocks, str rounding"
)
_OUTPUTS = (
    "Tensor(a!) q_out, Tensor(b!)? k_out, Tensor(c!)? k_cache, Tensor(d!)? v_cache, "
    "Tensor? slots, Tensor? v, float? k_scale, float? v_scale"
)
# Each goes at the end of the schemas. Its default is what a program that was stored without it
# means. The flag says that it concerns only a call that writes, as an argument of Store does.
_ADDED = [
    (f'str? over="{BY_SHAPE}"', False),
    ('str kind="rms"', False),
    ("Tensor? q_bias=None, Tensor? k_bias=None", False),
    ("bool after=False", False),
    ("bool q_without_weight=False, bool k_without_weight=False", False),
    ("bool round_before_weight=False, bool round_between=False", False),
    ("float? q_out_scale=None, float? k_out_scale=None", True),
    ("Tensor? q_out_scales=None, Tensor? k_out_scales=None", True),
    ("Tensor? k_scales=None, Tensor? v_scales=None", True),
]
# A scale is one field. An op takes a number under its name, and a tensor under the plural.
_SCALE_TENSORS = {name: name + "s" for name in FIELDS if name.endswith("_scale")}


@functools.lru_cache(maxsize=256)
def rope_of(spec: str) -> RopeSettings:
    return RopeSettings._from_spec(spec)


class Signature:
    """A list of arguments in the syntax of PyTorch's schemas."""

    def __init__(self, *parts: str) -> None:
        self.text = ", ".join(parts)
        self.types: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        for declaration in self.text.split(", "):
            declared, _, default = declaration.partition("=")
            kind, name = declared.split()
            self.types[name] = kind
            if default:
                self.defaults[name] = ast.literal_eval(default)
        self.names = tuple(self.types)
        self.scales = tuple(pair for pair in _SCALE_TENSORS.items() if pair[0] in self.types)

    def arguments_of(self, call: Call) -> list[Any]:
        # An op names a Rope by its stored form, and has no q or k when it works in place.
        special = {"rope": None if call.rope is None else call.rope._spec}
        if call.inplace:
            special.update({"q_out": call.q, "k_out": call.k, "q": None, "k": None})
        for name, plural in self.scales:
            scale = getattr(call, name)
            is_tensor = isinstance(scale, Tensor)
            special[name], special[plural] = (None, scale) if is_tensor else (scale, None)
        return [special[name] if name in special else getattr(call, name) for name in self.names]

    def by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        return {**self.defaults, **dict(zip(self.names, values, strict=False))}

    def call_of(self, values: Sequence[Any]) -> Call:
        fields = self.by_name(values)
        for name, plural in self.scales:
            if (tensor := fields.pop(plural)) is not None:
                fields[name] = tensor
        if fields["rope"] is not None:
            fields["rope"] = rope_of(fields["rope"])
        if fields["q"] is None:
            fields.update(q=fields.pop("q_out"), k=fields.pop("k_out"), inplace=True)
        call = Call(**fields)
        return replace(call, flat_weights(call)) if call.over == BY_SHAPE else call


ROTATE = Signature("Tensor q", _AFTER_Q, *(line for line, writes in _ADDED if not writes))
WRITE = Signature(_OUTPUTS, "Tensor? q", _AFTER_Q, *(line for line, _ in _ADDED))

# The tensors that a call without `out` and `store` reads.
INPUTS = tuple(name for name, kind in ROTATE.types.items() if kind.startswith("Tensor"))
# A field that is None by default may be None.
_OPTIONAL = {name for name, default in Call._field_defaults.items() if default is None}


def _converter(name: str, kind: str) -> Callable[[Any, str], Any]:
    if "!" in kind or name in ("q", "k"):
        return arguments.require_tensor
    if name in _SCALE_TENSORS:
        return arguments.scale_of
    converters: dict[str, Callable[[Any, str], Any]] = {
        "Tensor": arguments.tensor_of,
        "SymInt": arguments.integer_of,
        "int": arguments.integer_of,
        "float": arguments.real_of,
        "str": arguments.text_of,
        "bool": arguments.flag_of,
    }
    return converters[kind.removesuffix("?")]


_CONVERTERS = tuple(
    (name, _converter(name, kind), name in _OPTIONAL)
    for name, kind in WRITE.types.items()
    if name in FIELDS and name not in ("rope", "offsets")
)


def checked(call: Call) -> Call:
    """The call with values of the types that the schemas declare."""
    changes = {}
    for name, convert, is_optional in _CONVERTERS:
        value = getattr(call, name)
        if value is not None or not is_optional:
            changes[name] = convert(value, name)
    if call.offsets is not None:
        changes["offsets"], offset = arguments.tensor_or_integer(call.offsets, "offsets")
        changes["offset"] = call.offset + offset
    call = replace(call, changes)
    return without_tables(call) if call.rotary_dim == 0 else call
