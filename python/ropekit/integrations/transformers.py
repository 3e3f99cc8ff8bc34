"""ropekit's kernels in a transformers model."""

import torch

from ropekit.integrations._patch import Patch

__all__ = ["patch"]


def patch(model: torch.nn.Module) -> Patch:
    """Replaces this model's rotation, at once, by the ropekit call that behaves the same.

    The model keeps its own tables, so its results don't move, and no other model is affected. The
    handle lists what was ``replaced``, has ``undo()``, and works as a context manager.

    Raises:
        ValueError: Nothing could be replaced. The model is as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    return Patch(type(model).__name__, {"": model})
