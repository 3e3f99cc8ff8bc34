"""The function that a patched model calls in place of its own rotation."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from ropekit.integrations._form import Form, data_count, form_of
from ropekit.integrations._probe import Function, recipes_for
from ropekit.integrations._recipe import Recipe, run


def stand_in_for(original: Function, name: str) -> Function:
    """Runs a call by the recipe probed for its form, and leaves any other call to ``original``."""

    @functools.lru_cache(maxsize=256)
    def probe(form: Form) -> tuple[Recipe, ...]:
        return recipes_for(original, form)

    # torch.compile runs this while it traces, and keeps only the answer.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def known_recipes(form: Form) -> tuple[Recipe, ...]:
        return probe(form)

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def warn() -> bool:
        warnings.warn(
            f"ropekit has no equivalent for a call of {name}, so the model's own code runs it",
            RuntimeWarning,
            stacklevel=3,
        )
        return True

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        form, tensors = form_of(args, kwargs)
        if form is not None:
            count = data_count(form)
            data, tables = tensors[:count], tensors[count:]
            for recipe in known_recipes(form):
                if recipe.geometry.fits(data, tables[0]) and tables[0].shape == tables[-1].shape:
                    results = run(recipe, data, tables)
                    return results[0] if count == 1 else results
        warn()
        return original(*args, **kwargs)

    return stand_in
