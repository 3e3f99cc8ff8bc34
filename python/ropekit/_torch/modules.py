"""Reads a Norm's torch.nn modules at each call, since FSDP and loading replace their weights.

torch.compile traces this file.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ropekit._call import Call
from ropekit._stages import Norm, is_module
from ropekit._torch.operands import head_size

# RMSNorm's default eps is that of the type it computes in, or formerly that of its input.
_EPS_OF_INPUT = torch.__version__ < (2, 8)  # type: ignore[operator]


def norm_fields(norm: Norm, call: Call) -> dict[str, Any]:
    """The fields of the call that come from the modules."""
    if norm.weight_offset != 0:
        raise ValueError(
            f"weight_offset must be 0 beside a torch.nn.RMSNorm, but got {norm.weight_offset}"
        )
    fields: dict[str, Any] = {"eps": norm.eps}
    for name, module, x in (
        ("q_weight", norm.q_weight, call.q),
        ("k_weight", norm.k_weight, call.k),
    ):
        if not is_module(module):
            if module is not None and norm.eps is None:
                raise TypeError(f"Norm needs eps, since {name} is no torch.nn.RMSNorm")
            continue
        if type(module) is not torch.nn.RMSNorm:
            raise TypeError(
                f"{name} must be an array or exactly a torch.nn.RMSNorm, since another class may "
                f"have another formula, but got {type(module).__name__}; pass its weight and eps"
            )
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name[0]} must be a PyTorch tensor beside a torch.nn.RMSNorm, "
                f"but got {type(x).__name__}"
            )
        eps = _eps_of(module, x)
        if fields["eps"] is not None and eps != fields["eps"]:
            raise ValueError(
                f"a Norm has one eps, {fields['eps']}, but the module of {name} has {eps}"
            )
        fields["eps"] = eps
        fields[name] = _weight_of(module, x)
        if norm.over is not None:
            _check_over(norm.over, name, fields[name].numel(), head_size(call, x))
    return fields


def _eps_of(module: torch.nn.RMSNorm, x: Tensor) -> float:
    if module.eps is not None:
        return module.eps
    return torch.finfo(x.dtype if _EPS_OF_INPUT or x.dtype == torch.float64 else torch.float32).eps


def _weight_of(module: torch.nn.RMSNorm, x: Tensor) -> Tensor:
    """A module normalises all the values that its weight spans, as a flat weight does."""
    weight: Tensor | None = module.weight
    if weight is None:
        weight = torch.ones(module.normalized_shape, dtype=x.dtype, device=x.device)
    return weight if weight.dim() == 1 else weight.flatten()


def _check_over(over: str, name: str, count: int, size: int) -> None:
    own = "head" if count == size else "heads"
    if over != own:
        raise ValueError(
            f"over must be {own!r} beside the module of {name}, which normalises {count} values "
            f"where a head has {size}, but got {over!r}"
        )
