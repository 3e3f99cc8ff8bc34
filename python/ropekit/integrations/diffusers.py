"""ropekit's kernels in a diffusers model, such as Flux or Wan."""

from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.models.modeling_utils import ModelMixin

from ropekit.integrations._patch import Patch
from ropekit.integrations._variant import original_class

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
    handle = Patch(type(model).__name__, roots)
    for root in roots.values():
        for kind in {type(getattr(module, "processor", None)) for module in root.modules()}:
            _register_like_original(kind)
    return handle


def _register_like_original(processor: type) -> None:
    # Skip-layer guidance looks a processor up by its exact class.
    registry: Any = AttentionProcessorRegistry
    try:
        metadata = registry.get(original_class(processor))
    except ValueError:
        return
    registry.register(processor, metadata)
