"""Random calls through Python: each is right, or refused with memory unchanged.

ROPEKIT_TEST_EXAMPLES sets how many calls each test makes with each kind of array.
"""

import os

import numpy as np
import pytest
import reference
from kits import noise
from reference import DTYPES, ORDERS, PAIRINGS, assert_right, assert_same_bits

import ropekit

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

ROWS = 40
seeded = hypothesis.settings(
    max_examples=int(os.environ.get("ROPEKIT_TEST_EXAMPLES", "100")),
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.generate],  # the calls are small already, and shrinking takes minutes
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


class Call:
    """A valid call, and the float64 results of its separate steps."""

    def __init__(self, data, kit):
        self.draw, self.kit = data.draw, kit
        self.buffers = []  # each with the bits it starts from, and the index of the view in it
        self.layout = self.pick([*ORDERS, "thd"])
        self.tokens = (1 if self.layout == "thd" else self.between(1, 3), self.between(0, 6))
        self.keywords = {"layout": self.layout}
        self.padding = np.zeros(self.tokens, bool)

        blocks = self.pick([1, 1, 2, 3])
        width = 2 * blocks * self.pick([1, 3, 4, 8, 16, 20])
        before, after = self.pick([0, 0, 1, 8]), self.pick([0, 0, 3, 16])
        self.window = {
            "pairing": self.pick(PAIRINGS),
            "blocks": blocks,
            "rotary_dim": width,
            "rotary_offset": self.pick([before, -width - after]),
        }
        dtype = self.pick(DTYPES)
        self.inputs = [
            noise((*self.tokens, self.between(1, 5), before + width + after), dtype, seed)
            for seed in range(self.between(1, 2))
        ]
        self.arrays = [self.view(self.laid_out(x)) for x in self.inputs]
        self.tables = self.draw_source(self.draw_positions())
        self.norm = self.draw_norm()
        self.adjoint = self.keywords["adjoint"] = not self.norm and self.flip()
        self.keywords["inplace"] = self.window["pairing"] != "interleaved_to_half" and self.flip()

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def between(self, least, most):
        return self.draw(st.integers(least, most))

    def flip(self):
        return self.draw(st.booleans())

    def laid_out(self, x):
        return x[0] if self.layout == "thd" else x.transpose(ORDERS[self.layout])

    def view(self, values):
        """`values`, in the middle of a larger buffer whose dimensions are in any order."""
        margins = [self.pick([0, 0, 1, 8]) for _ in values.shape]
        inner = tuple(slice(m, m + n) for m, n in zip(margins, values.shape, strict=True))
        padded = np.pad(values, [(margin, margin) for margin in margins], constant_values=77)
        order = list(range(values.ndim))
        order = self.draw(st.permutations(order)) if self.flip() else order
        buffer = self.kit.put(padded.transpose(order))
        self.buffers.append((buffer, order, padded, inner))
        return self.kit.permute(buffer, np.argsort(order).tolist())[inner]

    def indices(self, values):
        return self.view(np.asarray(values, self.pick(["int32", "int64"])))

    def draw_positions(self):
        batch, length = self.tokens
        positions = np.broadcast_to(np.arange(length), self.tokens)
        if self.layout == "thd" and self.flip():
            ends = sorted(self.draw(st.lists(st.integers(0, length), min_size=1, max_size=4)))
            self.keywords["cu_seqlens"] = self.indices([0, *ends])
            self.padding = positions >= ends[-1]
            positions = positions - np.array([0, *ends])[np.searchsorted(ends, positions, "right")]
        if self.flip():
            positions = np.random.default_rng(self.between(0, 99)).integers(0, 30, self.tokens)
            given = {"thd": positions[0], "sbhd": positions.T}.get(self.layout, positions)
            self.keywords["positions"] = self.indices(given)
        elif "cu_seqlens" not in self.keywords and self.flip():
            offsets = np.array([self.between(0, 30) for _ in range(batch)])
            self.keywords["offsets"] = self.indices(offsets)
            return positions + offsets[:, None]
        self.keywords["offsets"] = self.between(0, 9)
        return positions + self.keywords["offsets"]

    def draw_source(self, positions):
        source, width = self.pick(["rope", "cos", "angles"]), self.window["rotary_dim"]
        if source == "rope":
            self.function = ropekit.Rope(self.inputs[0].shape[-1], theta=500.0, **self.window)
            return reference.cos_sin(positions, reference.frequencies(width, 500.0))
        self.function = ropekit.apply
        cos, sin = noise((2, ROWS, self.pick([width, width // 2])), self.pick(DTYPES))
        if source == "cos":
            self.keywords.update(self.window, cos=self.view(cos), sin=self.view(sin))
            return cos[positions], sin[positions]
        self.keywords.update(self.window, angles=self.view(cos))
        return np.cos(reference.wide(cos))[positions], np.sin(reference.wide(cos))[positions]

    def draw_norm(self):
        if self.between(0, 2) != 2:
            return []
        weights = [noise((x.shape[-1] * self.pick([1, x.shape[-2]]),)) for x in self.inputs]
        self.keywords["norm"] = ropekit.Norm(*map(self.view, weights), eps=1e-3)
        return weights

    def run(self, **changes):
        shapes = [(array.shape, array.dtype, self.kit.strides(array)) for array in self.arrays]
        hypothesis.note(
            f"{self.function}, {shapes}, with {list(self.keywords)} and {list(changes)}"
        )
        found = self.function(*self.arrays, **{**self.keywords, **changes})
        return found if len(self.arrays) == 2 else (found,)

    def exact(self, index):
        x = self.inputs[index]
        normed = reference.normalise(x, self.norm[index], eps=1e-3) if self.norm else x
        turned = reference.rotate(normed, *self.tables, **self.window, adjoint=self.adjoint)
        return reference.Exact(*map(self.laid_out, reference.passing(turned, x, self.padding)))

    def assert_kept(self, written=0):
        """Every buffer has its first bits, apart from the views in the first `written` of them."""
        for number, (buffer, order, before, inner) in enumerate(self.buffers):
            after = self.kit.get(buffer).transpose(np.argsort(order))
            if number < written:
                after[inner] = before[inner]
            assert_same_bits(after, before)


@pytest.fixture
def fast_kit(any_kit):
    if any_kit.name == "cupy":
        pytest.skip("CuPy compiles a kernel to copy each new kind of view")
    return any_kit


@seeded
@hypothesis.given(st.data())
def test_a_valid_call_is_right_and_writes_nothing_else(fast_kit, data):
    call = Call(data, fast_kit)
    for index, result in enumerate(call.run()):
        found = fast_kit.get(result)
        share = (1e-12 if found.dtype == np.float64 else 1e-6) * (2 if call.norm else 1)
        assert_right(found, call.exact(index), share=share)
    call.assert_kept(written=len(call.arrays) if call.keywords["inplace"] else 0)


@seeded
@hypothesis.given(st.data())
def test_a_call_with_junk_for_an_argument_is_refused_and_changes_nothing(fast_kit, data):
    call = Call(data, fast_kit)
    names = ["layout", "positions", "offsets", "cu_seqlens", "out", "norm", "store"]
    if call.function is ropekit.apply:
        names += ["cos", "sin", "angles", "rounding", *call.window]
    shape = call.draw(st.lists(st.sampled_from([0, 1, 7]), max_size=4))
    array = fast_kit.put(np.ones([*shape, 11]), call.pick(["float32", "int64", "int8"]))
    name = call.pick(names)
    junk = call.pick([array, array, "junk", b"thd", 1.5, 1j, 2**70, -(2**63), (), [0], object()])
    # Only a kernel can see the values of boundaries on a GPU. test_faults.py covers that.
    hypothesis.assume(not (name == "cu_seqlens" and fast_kit.device == "cuda" and not shape))
    with pytest.raises((TypeError, ValueError), match=name.removesuffix("s")):
        call.run(**{name: junk})
    call.assert_kept()
