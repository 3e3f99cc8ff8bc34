"""ropekit's kernels in a diffusers model, such as Flux or Wan."""

from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin

from ropekit.integrations._patch import Patch

__all__ = ["patch"]


def patch(model: Any) -> Patch:
    """Replaces the rotation of a model, or of a pipeline's diffusers models, at once.

    It works as `ropekit.integrations.transformers.patch` does. Attention processors that are set
    afterwards are not patched.

    Raises:
        ValueError: Nothing could be replaced. The model is as it was.
    """
    roots: dict[str, Any]
    if isinstance(model, torch.nn.Module):
        roots = {"": model}
    elif hasattr(model, "components"):
        roots = {name: m for name, m in model.components.items() if isinstance(m, ModelMixin)}
    else:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline, but got {type(model).__name__}"
        )
    return Patch(type(model).__name__, roots)
