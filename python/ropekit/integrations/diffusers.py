"""ropekit's kernels in a diffusers model, such as Flux or Wan."""

from typing import Any

import torch

from ropekit.integrations._patch import Patch

__all__ = ["patch"]


def patch(model: Any, *, norm: bool = True) -> Patch:
    """Patches a model, or all of a pipeline's models, with its text encoders.

    It works as `ropekit.integrations.transformers.patch` does. Attention processors that are set
    afterwards are not patched.

    Raises:
        ValueError: Nothing could be replaced. The model is as it was.
    """
    roots: dict[str, Any]
    if isinstance(model, torch.nn.Module):
        roots = {"": model}
    elif hasattr(model, "components"):
        parts = model.components.items()
        roots = {name: part for name, part in parts if isinstance(part, torch.nn.Module)}
    else:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline, but got {type(model).__name__}"
        )
    return Patch(type(model).__name__, roots, norm)
