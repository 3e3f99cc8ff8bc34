"""What an implementation hands to the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.inputs import Layer


@dataclass(frozen=True)
class Call:
    """`run` is timed. `results` turns its return value into q, k and any gradients, untimed."""

    run: Callable[[], Any]
    results: Callable[[Any], Sequence[Tensor]] | None = tuple  # None: nothing to check


Prepare = Callable[[Layer], Call]


class Unsupported(Exception):
    """The implementation has no call for this case."""


def require(condition: object, lack: str) -> None:
    if not condition:
        raise Unsupported(lack)


def in_place(layer: Layer, *steps: Callable[[], Any]) -> Call:
    """A call whose steps leave their results in the layer's q and k."""
    run = steps[0] if len(steps) == 1 else lambda: [step() for step in steps]
    return Call(run, lambda _: (layer.q, layer.k))


def forward_and_backward(layer: Layer, forward: Callable[[], Sequence[Tensor]]) -> Call:
    def run() -> tuple[Tensor, ...]:
        outputs = forward()
        grads = torch.autograd.grad(outputs, layer.leaves, layer.output_grads)
        return *(output.detach() for output in outputs), *grads

    return Call(run)
