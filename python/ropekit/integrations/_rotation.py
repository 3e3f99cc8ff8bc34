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

_MAX_SHAPES = 1024


class Rotation:
    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name
        self.reads = Reads(function)
        self._verdicts: dict[Any, bool] = {}
        self._by_shapes: dict[Any, Any] = {}

        @functools.lru_cache(maxsize=256)
        def probe(form: Form, setting: Setting) -> Any:
            return recipes_for(function, list(self.reads.numbers), form, setting)

        # torch.compile runs this while it traces, and keeps only the answer.
        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def known_recipes(form: Form, device: torch.device, autocast: Any) -> Any:
            try:
                return probe(form, Setting(str(device), autocast))
            except NoEquivalent as reason:  # for this call alone
                return str(reason)

        self._known_recipes = known_recipes

    def rotates(self, constants: dict[str, Any]) -> bool:
        """Whether it is a rotation in some usual call that has these keyword arguments."""
        key = tuple(constants.items())
        if key not in self._verdicts:
            self._verdicts[key] = is_rotation(self.function, constants)
        return self._verdicts[key]

    def plan(self, function: Function, arguments: Any, tensors: list[Any]) -> Any:
        """The recipe for a call and the count of its data tensors, or else why there is none."""
        if function is not self.function:
            return f"it was replaced after the patch, by {_origin(function)}"
        if self.reads.obstacle is not None:
            return self.reads.obstacle
        change = self.reads.change()
        if change is not None:
            return f"it reads {change}, which changed after the patch"
        if arguments is None or not tensors:
            return "it has an argument that no probe can make up"
        autocast = autocast_type(tensors[0].device.type == "cuda")
        if is_compiling():
            return self._choose(arguments, tensors, autocast)
        key = (arguments, autocast, *[(x.shape, x.dtype, x.device) for x in tensors])
        try:
            plan = self._by_shapes.get(key)
        except TypeError:  # the sizes are symbolic
            return self._choose(arguments, tensors, autocast)
        if plan is None:
            plan = self._choose(arguments, tensors, autocast)
            if len(self._by_shapes) == _MAX_SHAPES:
                self._by_shapes.clear()
            if not isinstance(plan, str):
                self._by_shapes[key] = plan
        return plan

    def _choose(self, arguments: tuple[Argument, ...], tensors: list[Any], autocast: Any) -> Any:
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device or device.type not in ("cpu", "cuda"):
                return "its tensors are not all on the CPU, or all on one CUDA device"
            if len(tensor.shape) < 2:
                return "it is given a tensor of fewer than two dimensions"
        form = arguments, tuple([outline_of(tensor) for tensor in tensors])
        recipes: tuple[Recipe, ...] | str = self._known_recipes(form, device, autocast)
        if isinstance(recipes, str):
            return recipes
        count = data_count(form)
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
