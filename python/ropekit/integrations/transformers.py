"""ropekit's kernels in a transformers model."""

import torch

from ropekit.integrations._patch import Patch

__all__ = ["patch"]


def patch(model: torch.nn.Module, *, norm: bool = True) -> Patch:
    """Runs this model's q/k norms and its rotation as one ropekit call that behaves the same.

    The model keeps its own tables and weights, and no other model is affected. The handle has a
    ``report`` of what ran and ``undo()``, and works as a context manager.

    Args:
        norm: Fuse the norms too. Only the order of their sums changes. With False the model keeps
            its own norms, and its results keep every bit.

    Raises:
        ValueError: Nothing could be replaced. The model is as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    return Patch(type(model).__name__, {"": model}, norm)
