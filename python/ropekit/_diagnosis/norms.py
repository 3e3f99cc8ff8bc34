"""Finds a norm between the tensors, from the pairs' lengths, which a rotation does not change.

With the weights before the rotation, a pair's squared length is a weighted sum of its normalised
inputs' squares. With them after it, the inputs' is such a sum of the outputs'. Both are linear
regressions. A channel that is faint beside its partner hardly adds to the length, so its weight may
stay unknown. Its pair is then left out.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ropekit._diagnosis.numbers import TINY, Array, format_ranges
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window, as_complex, usual_windows

_KINDS = ("an RMS norm over each head", "a layer norm over each head", "an RMS norm over all heads")
_EPSILONS = (1e-6, 1e-5)
_TRIAL_ROWS = np.s_[:64, :4]
_MIN_ROWS = 12  # for each pair of weights
_MAX_MISFIT = 0.02  # relative, of a squared length. bfloat16 leaves about a third of this.
_MIN_AGREEING = 0.8  # of the first token's channels, for it to be at position 0
_MAX_WEIGHT_SIGMA = 0.01  # relative
_CLEARLY_WORSE = 1.5  # a ratio of misfits


@dataclass(frozen=True)
class NormFit:
    kind: str | None
    eps: float = _EPSILONS[0]
    after: bool = False
    per_head: bool = False  # whether each head has weights of its own
    weights: Array | float = 1.0  # 0 where unknown
    misfit: float = np.inf

    def normalised(self, x: Array) -> Array:
        if self.kind is None:
            return x
        x = x - x.mean(axis=2, keepdims=True) if "layer" in self.kind else x
        squares = (x * x).mean(axis=(1, 2) if "all heads" in self.kind else 2, keepdims=True)
        return np.asarray(x / np.sqrt(squares + self.eps))

    def undo(self, before: Array, after: Array) -> tuple[Array, Array]:
        x, weights = self.normalised(before), np.asarray(self.weights, before.dtype)
        x, after = x * (weights != 0), after * (weights != 0)
        return (x, after / np.where(weights, weights, 1)) if self.after else (x * weights, after)

    def fitted(self, x: Array, y: Array, window: Window) -> NormFit:
        """``x`` is normalised. Weighted least squares, since errors follow the lengths."""
        inside = window.output_channels()
        outside = np.setdiff1d(np.arange(x.shape[2]), inside)
        channels = np.hstack([inside, [outside, outside]]).T  # those are their own partners
        terms, targets = (y, x) if self.after else (x, y)
        lengths = (targets[..., channels] ** 2).sum(axis=-1, keepdims=True)
        terms = terms[..., channels] ** 2 / (lengths + 1e-30) * (lengths > 0)
        heads = "h" if self.per_head else ""
        normal = np.einsum(f"thpa,thpb->{heads}pab", terms, terms)
        inverse = np.linalg.pinv(normal, hermitian=True)
        factors = (inverse @ np.einsum(f"thpa->{heads}pa", terms)[..., None])[..., 0].clip(1e-12)
        errors = ((terms * factors).sum(axis=-1) - 1)[lengths[..., 0] > 0]
        rows = len(x) * (1 if self.per_head else x.shape[1])
        if rows < _MIN_ROWS or not len(errors):
            return self
        misfit = np.sqrt((errors**2).mean() / (1 - 2 / rows))
        sigmas = misfit * np.sqrt(np.einsum("...aa->...a", inverse)) / (2 * factors)
        known = ((sigmas > 0) & (sigmas < _MAX_WEIGHT_SIGMA)).all(axis=-1, keepdims=True)
        weights = np.empty((*factors.shape[:-2], x.shape[2]))
        weights[..., channels] = known * factors ** (-0.5 if self.after else 0.5)
        return replace(self, weights=weights, misfit=misfit)


def find_norm(sample: Sample) -> tuple[NormFit, str] | None:
    """The norm, and a sentence about it. ``sample`` has all heads."""
    if sample.head_dim % 2:
        return None
    y, trials = sample.after[_TRIAL_ROWS], {}
    for rough, window in product(map(NormFit, _KINDS[:2]), usual_windows(sample.head_dim)):
        x = rough.normalised(sample.before[_TRIAL_ROWS])
        trials[rough.fitted(x, y, window).misfit] = window
    window, fits = trials[min(trials)], []
    for kind, eps in [(None, 0.0), *product(_KINDS, _EPSILONS)]:
        x = NormFit(kind, eps).normalised(sample.before[_TRIAL_ROWS[0]])[_TRIAL_ROWS]
        for after_rotation, per_head in product((False, True), repeat=2):
            fits.append(NormFit(kind, eps, after_rotation, per_head).fitted(x, y, window))
    # The simplest of those that are about as good as the best. The first four have no norm at all.
    least = min(fit.misfit for fit in fits)
    close = [fit for fit in fits if fit.misfit < _CLEARLY_WORSE * least + TINY]
    if least > _MAX_MISFIT or close[0].kind is None:
        return None
    best = min(close, key=lambda fit: (fit.per_head, fit.misfit))
    x = best.normalised(sample.before)
    best = best.fitted(x, sample.after, window)
    # Lengths hide a weight's sign, and a faint channel's weight. Position 0 shows both.
    direct = sample.after[0] / np.where(x[0] == 0, np.inf, x[0])
    direct = direct if best.per_head else np.median(direct, axis=0)
    agrees = abs(direct - best.weights) < _MAX_MISFIT * best.weights
    if agrees.sum() > _MIN_AGREEING * np.count_nonzero(best.weights):
        best = replace(best, weights=np.where(agrees | (direct == 0), best.weights, direct))
    # Elsewhere a negative weight mirrors its pair, and nothing tells which channel has it.
    before, after = best.undo(sample.before, sample.after)
    x, y = as_complex(replace(sample, before=before, after=after), window)
    turned, mirrored = (abs((z * y).sum(axis=1)).sum(axis=0) for z in (x.conj(), x))
    weights = np.atleast_2d(best.weights)
    weights[:, window.output_channels()[:, mirrored > (1 + _MAX_MISFIT) * turned]] = 0
    # Both orders fit if a pair's two weights are equal.
    order = " or ".join(("before", "after")[x] for x in sorted({fit.after for fit in close}))
    kinds = " or ".join(dict.fromkeys(str(fit.kind) for fit in close))
    if not len(known := weights[weights != 0]):
        return None
    said = f"Between the tensors lies {kinds}, {order} the rotation, with weights from"
    said += f" {known.min():.2f} to {known.max():.2f}. That is right for a model with a q/k norm."
    unknown = format_ranges(np.flatnonzero(~weights.all(axis=0)))
    said += f" Channels {unknown} don't show their weights, and were not checked." * bool(unknown)
    return replace(best, weights=weights), said
