"""Reads a Norm's torch.nn modules at each call, since FSDP and loading replace their weights.

torch.compile traces this file.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ropekit._call import Call
from ropekit._stages import Norm, is_module
from ropekit._torch.operands import head_size, heads_dim, norm_size

# RMSNorm's default eps is that of the type it computes in, or formerly that of its input.
_EPS_OF_INPUT = torch.__version__ < (2, 8)  # type: ignore[operator]


def norm_fields(norm: Norm, call: Call) -> dict[str, Any]:
    """The fields of a call that come from the modules. ``call`` has those of ``norm`` already."""
    operands = (("q", norm.q_weight, call.q), ("k", norm.k_weight, call.k))
    has_array = False
    for operand, weight, _ in operands:
        if weight is not None and not is_module(weight):
            has_array = True
            if norm.eps is None:
                raise TypeError(f"Norm needs eps, since {operand}_weight is no torch.nn module")

    # Among modules alone, the default kind gives way to theirs.
    fields: dict[str, Any] = {
        "eps": norm.eps,
        "kind": call.kind if has_array or call.kind != "rms" else None,
    }
    modules: list[Any] = [operand for operand in operands if is_module(operand[1])]
    for operand, module, x in modules:
        _check_module(call, operand, module, x)
        _check_over(call, operand, _count_of(module), x)
    # A module without a weight has no other way to say that it spans all the heads.
    spans = [m.weight is None and _count_of(m) == _token_size(call, x) for _, m, x in modules]
    if not has_array and call.over is None and all(spans):
        fields["over"] = "heads"
    for operand, module, x in modules:
        kind = "layer" if type(module) is torch.nn.LayerNorm else "rms"
        for name, value in (("eps", _eps_of(module, x)), ("kind", kind)):
            if fields[name] is not None and fields[name] != value:
                raise ValueError(
                    f"a Norm has one {name}, {fields[name]!r}, "
                    f"but the module of {operand}_weight has {value!r}"
                )
            fields[name] = value
        fields.update(_parameters_of(call, fields.get("over", call.over), operand, module, x))
    return fields


def _check_module(call: Call, operand: str, module: Any, x: Any) -> None:
    if type(module) is not torch.nn.RMSNorm and type(module) is not torch.nn.LayerNorm:
        raise TypeError(
            f"{operand}_weight must be an array or exactly a torch.nn.RMSNorm or LayerNorm, since "
            f"another class may have another formula, but got {type(module).__name__}; pass its "
            "weight and eps"
        )
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{operand} must be a PyTorch tensor beside a torch.nn.{type(module).__name__}, "
            f"but got {type(x).__name__}"
        )
    if getattr(call, operand + "_bias") is not None:
        raise ValueError(f"{operand}_bias must not be given beside a module, which has its own")


def _eps_of(module: Any, x: Tensor) -> Any:
    if module.eps is not None:
        return module.eps
    return torch.finfo(x.dtype if _EPS_OF_INPUT or x.dtype == torch.float64 else torch.float32).eps


def _count_of(module: Any) -> int:
    """How many values it normalises together."""
    return int(math.prod(module.normalized_shape))


def _token_size(call: Call, x: Tensor) -> int:
    """The channels of all heads."""
    has_heads = call.layout != "bsd" and x.dim() >= 3
    return x.shape[-1] * (x.shape[heads_dim(call)] if has_heads else 1)


def _parameters_of(call: Call, over: Any, operand: str, module: Any, x: Tensor) -> dict[str, Any]:
    """A module normalises all the values that its weight spans, as a flat weight does."""
    weight, count = module.weight, _count_of(module)
    # Where `over` would not span the module's values, the weight's shape has to say what does.
    if weight is None and count != (
        _token_size(call, x) if over == "heads" else norm_size(call, x)
    ):
        weight = torch.ones(count, dtype=x.dtype, device=x.device)
    return {
        operand + "_weight": _flat(weight),
        operand + "_without_weight": weight is None,
        operand + "_bias": _flat(module.bias) if type(module) is torch.nn.LayerNorm else None,
    }


def _flat(parameter: Any) -> Any:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.flatten()


def _check_over(call: Call, operand: str, count: int, x: Tensor) -> None:
    if call.over == "heads" and count == _token_size(call, x):  # also where there is one head
        return
    size = head_size(call, x)
    own = "head" if count == size else "heads" if count > size else "unrotated"
    if call.over == "unrotated":
        if count != norm_size(call, x):
            raise ValueError(
                f"the module of {operand}_weight must normalise the {norm_size(call, x)} unrotated "
                f"channels of a head, but normalises {count} values"
            )
    elif call.over is not None and call.over != own:
        raise ValueError(
            f"over must be {own!r} beside the module of {operand}_weight, which normalises {count} "
            f"values where a head has {size}, but got {call.over!r}"
        )
