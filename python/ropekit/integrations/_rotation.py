"""A model's rotation function, with the recipes that probes have found for its calls."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch.compiler import is_compiling

from ropekit.integrations._form import Argument, Form, data_count, outline_of
from ropekit.integrations._probe import Function, is_rotation, recipes_for
from ropekit.integrations._reads import NoEquivalent, Reads, origin_of
from ropekit.integrations._recipe import Recipe
from ropekit.integrations._report import note
from ropekit.integrations._trial import Setting, autocast_type


class Rotation:
    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name
        self.reads = Reads(function)
        self._verdicts: dict[Any, bool] = {}

        @functools.lru_cache(maxsize=256)
        def probe(form: Form, setting: Setting) -> Any:
            return recipes_for(function, list(self.reads.numbers), form, setting)

        # torch.compile runs this while it traces, and keeps only the answer.
        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def known_recipes(form: Form, device: torch.device, autocast: Any, moves: bool) -> Any:
            try:
                return probe(form, Setting(str(device), autocast, moves))
            except NoEquivalent as reason:  # for this call alone
                return str(reason)

        self._known_recipes = known_recipes

    def rotates(self, constants: dict[str, Any]) -> bool:
        """Whether it is a rotation in some usual call that has these keyword arguments."""
        key = tuple(constants.items())
        if key not in self._verdicts:
            self._verdicts[key] = is_rotation(self.function, constants)
        return self._verdicts[key]

    def obstacle(self, function: Function) -> str | None:
        """Why the probes don't speak for the function that the model calls now, or None."""
        if function is not self.function:
            return f"it was replaced after the patch, by {_origin(function)}"
        reads = self.reads
        change = reads.change()
        if change is not None:
            return reads.obstacle or f"it reads {change}, which changed after the patch"
        return reads.obstacle

    def recipe_for(self, arguments: tuple[Argument, ...] | None, tensors: list[Any]) -> Any:
        """The recipe for a call and the count of its data tensors, or else why there is none."""
        if arguments is None or not tensors:
            return "it has an argument that no probe can make up"
        if any(len(tensor.shape) < 2 for tensor in tensors):
            return "it is given a tensor of fewer than two dimensions"
        form = arguments, tuple([outline_of(tensor) for tensor in tensors])
        count = data_count(form)
        device, of_tables = tensors[0].device, tensors[-1].device
        devices = [device] * count + [of_tables] * (len(tensors) - count)
        if device.type not in ("cpu", "cuda") or devices != [tensor.device for tensor in tensors]:
            return "its tensors are not all on the CPU, or all on one CUDA device"
        moves = of_tables != device
        if moves and of_tables.type != "cpu":
            return "its tables are on another GPU"
        autocast = autocast_type(device.type == "cuda")
        recipes: tuple[Recipe, ...] | str = self._known_recipes(form, device, autocast, moves)
        if isinstance(recipes, str):
            return recipes
        q, k, table = tensors[0].shape, tensors[count - 1].shape, tensors[count].shape
        for recipe in recipes:
            if recipe.geometry.fits(q, k, table) and table == tensors[-1].shape:
                return recipe, count
        return "the sizes of q, k and the tables don't match as in the probe"


def _origin(function: Function) -> str:
    return "another function" if is_compiling() else origin_of(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def step_aside(name: str, reason: str) -> bool:
    note(name, "", reason)
    warnings.warn(
        f"ropekit has no equivalent for a call of {name}, so the model's own code runs it: "
        + reason,
        RuntimeWarning,
        stacklevel=3,
    )
    return True


_rotations: dict[tuple[Function, str], Rotation] = {}


def rotation_for(function: Function, name: str) -> Rotation:
    """The same object each time, until something that the function reads has changed."""
    known = _rotations.get((function, name))
    if known is None or known.reads.change() is not None:
        known = _rotations[function, name] = Rotation(function, name)
    return known
