"""A refused call names the argument, the rule and the value, and changes no memory."""

import numpy as np
import pytest
from kits import Kit, noise
from reference import assert_right, assert_same_bits, rotate_at

import ropekit
from ropekit import Norm, Store


class Arrays:
    """Makes arrays, and remembers their bits. Its attributes suit a valid call."""

    def __init__(self, kit):
        self.kit, self.made = kit, []
        self.q, self.k, self.v = self(2, 3, 4, 8), self(2, 3, 2, 8), self(2, 3, 2, 8)
        self.table, self.weight = self(3, 8), self(8)
        self.cache, self.slots = self(2, 4, 2, 8), self.put(np.arange(6).reshape(2, 3))

    def put(self, values):
        self.made.append((self.kit.put(values), values))
        return self.made[-1][0]

    def __call__(self, *shape, dtype="float32"):
        return self.put(noise(shape, dtype, seed=len(self.made)))

    def indices(self, *shape):
        return self.put(np.zeros(shape, "int64"))

    def norm(self, **changes):
        return Norm(**{"q_weight": self.weight, "k_weight": self.weight, "eps": 1e-6, **changes})

    def store(self, **changes):
        return Store(**{"k_cache": self.cache, "slots": self.slots, **changes})

    def packed(self, **changes):
        return {"q": self.q[0], "k": self.k[0], "layout": "thd", **changes}

    def writing(self, *out):
        return {"inplace": False, "out": out}

    def scaled(self, out_scale):
        out = self(2, 3, 4, 8, dtype="float16"), self(2, 3, 2, 8, dtype="float16")
        return {**self.writing(*out), "out_scale": out_scale}


# Each row is the words of the message, and what differs from a valid call.
VALUE_ERRORS = [
    (r"layout must be named.*\[2, 3, 4, 8\]", lambda a: {"layout": None}),
    (r"layout must be named.*\[3, 4, 8\]", lambda a: a.packed(layout=None)),
    ("layout must be named", lambda a: a.packed(layout=None, offsets=1, norm=a.norm())),
    ("layout must be one of .* but got 'BSHD'", lambda a: {"layout": "BSHD"}),
    (r"layout thd needs 3 dimensions.*\[2, 3, 4, 8\]", lambda a: {"layout": "thd"}),
    (r"q must have 3 or 4 dimensions.*\[3, 8\]", lambda a: {"q": a(3, 8)}),
    (r"k must have the tokens of q.*\[2, 4, 2, 8\]", lambda a: {"k": a(2, 4, 2, 8)}),
    ("head size of k must be that of q, 8.* 16", lambda a: {"k": a(2, 3, 2, 16)}),
    ("pairing must be one of .* but got 'neox'", lambda a: {"pairing": "neox"}),
    ("interleaved_to_half .* in place", lambda a: {"pairing": "interleaved_to_half"}),
    ("rotary_dim must be given.* 4 wide", lambda a: {"cos": a(3, 4), "sin": a(3, 4)}),
    ("rotary_dim must be positive, or 0 .* -1", lambda a: {"rotary_dim": -1}),
    ("rotary_dim must be positive and even, but got 5", lambda a: {"rotary_dim": 5}),
    ("rotary_dim 16 .* inside the head.* 8", lambda a: {"rotary_dim": 16}),
    ("rotary_offset 2 must lie inside the head", lambda a: {"rotary_offset": 2}),
    ("rotary_offset -10 must lie inside the head", lambda a: {"rotary_offset": -10}),
    ("blocks must .* but got 3", lambda a: {"blocks": 3}),
    (f"blocks must .* but got {2**32 + 1}", lambda a: {"blocks": 2**32 + 1}),
    (r"cos must be 3 wide .* or 6 .*\[3, 8\]", lambda a: {"rotary_dim": 6}),
    ("cos and sin, or angles.* but got cos$", lambda a: {"sin": None}),
    ("but got cos sin angles", lambda a: {"angles": a.table}),
    (r"sin must have the shape of cos.*\[4, 8\]", lambda a: {"sin": a(4, 8)}),
    (r"cos must .* 2 sequences.*\[3, 3, 8\]", lambda a: {"cos": a(3, 3, 8), "sin": a(3, 3, 8)}),
    ("cos must .* without cu_seqlens", lambda a: a.packed(cos=a(1, 3, 8), sin=a(1, 3, 8))),
    ("rounding must be one of .* 'up'", lambda a: {"rounding": "up"}),
    ("eager.* norm", lambda a: {"rounding": "eager", "norm": a.norm()}),
    (
        "eager.* angles",
        lambda a: {"rounding": "eager", "cos": None, "sin": None, "angles": a.table},
    ),
    (r"positions must .*\[2, 3\].*\[3, 2\]", lambda a: {"positions": a.indices(3, 2)}),
    (r"positions must .*\[2, 3\].*\[2, 1\]", lambda a: {"positions": a.indices(2, 1)}),
    (r"offsets without positions .*\[2\].*\[3\]", lambda a: {"offsets": a.indices(3)}),
    (r"offsets beside .*\[3\]", lambda a: {"positions": a.indices(3), "offsets": a.indices(3)}),
    (f"offsets must fit in 64 bits, but got {2**64}", lambda a: {"offsets": 2**64}),
    ("cu_seqlens needs layout thd", lambda a: {"cu_seqlens": a.indices(3)}),
    (r"cu_seqlens must have shape .*\[0\]", lambda a: a.packed(cu_seqlens=a.indices(0))),
    ("inplace=True and out", lambda a: {"out": (a(2, 3, 4, 8), a(2, 3, 2, 8))}),
    (r"k's out must have the shape of k.*\[2, 3, 4, 8\]", lambda a: a.writing(a.q, a(2, 3, 4, 8))),
    ("k is written, so it must not overlap q", lambda a: {"k": a.q}),
    ("k is written, so it must not overlap q", lambda a: {"q": a.q[:, :, :3], "k": a.q[:, :, 2:]}),
    ("out is written, so it must not overlap q", lambda a: a.writing(a(2, 3, 4, 8), a.q[:, :, :2])),
    ("q is written, so it must not overlap cos", lambda a: {"cos": a.q[0, :, 0]}),
    ("adjoint cannot be combined with norm", lambda a: {"adjoint": True, "norm": a.norm()}),
    ("adjoint cannot be combined with store", lambda a: {"adjoint": True, "store": a.store()}),
    (r"q_weight must .*\[8\].*\[32\].*\[16\]", lambda a: {"norm": a.norm(q_weight=a(16))}),
    (r"k_weight must .*\[8\].*\[16\].*\[32\]", lambda a: {"norm": a.norm(k_weight=a(32))}),
    ("k_weight must be given exactly when k is", lambda a: {"norm": a.norm(k_weight=None)}),
    ("k_weight must be given exactly when k is", lambda a: {"k": None, "norm": a.norm()}),
    ("over must be named", lambda a: {"norm": a.norm(q_weight=a(4, 8), k_weight=a(2, 8))}),
    ("over must be one of .* 'all'", lambda a: {"norm": a.norm(over="all")}),
    ("kind must be one of .* 'batch'", lambda a: {"norm": a.norm(kind="batch")}),
    ("q_weight may be the number 1 only, but got 2", lambda a: {"norm": a.norm(q_weight=2)}),
    (r"k_bias must have the shape of k_weight.*\[16\]", lambda a: {"norm": a.norm(k_bias=a(16))}),
    ("q_bias needs q_weight", lambda a: {"norm": a.norm(q_weight=None, q_bias=a(8))}),
    ("q_bias has values for each head", lambda a: {"norm": a.norm(q_weight=1, q_bias=a(32))}),
    ("needs channels outside the window", lambda a: {"norm": a.norm(over="unrotated")}),
    (
        r"k_weight must .*\[2\].* for the unrotated channels.*\[8\]",
        lambda a: {
            "rotary_dim": 6,
            "cos": a(3, 3),
            "sin": a(3, 3),
            "norm": a.norm(over="unrotated"),
        },
    ),
    ("cos has shape .* but k has 2 heads", lambda a: {"cos": a(1, 3, 4, 8), "sin": a(1, 3, 4, 8)}),
    ("out_scale needs out", lambda a: {"out_scale": (2.0, 2.0)}),
    ("out_scale needs out", lambda a: {"inplace": False, "out_scale": (2.0, 2.0)}),
    ("q's out_scale must be finite and not zero.* 0", lambda a: a.scaled((0, 2.0))),
    ("k's out_scale must be finite and not zero.* inf", lambda a: a.scaled((2.0, np.inf))),
    (r"k's out_scale must .* 2 heads.*\[4\]", lambda a: a.scaled((a(4), a(4)))),
    (r"k_scale must .* 2 heads.*\[2, 2\]", lambda a: {"store": a.store(k_scale=a(2, 2))}),
    ("k_cache is written.* k_scale", lambda a: {"store": a.store(k_scale=a.cache[0, 0, :, 0])}),
    ("eps must .* but got -1", lambda a: {"norm": a.norm(eps=-1)}),
    ("weight_offset must be finite, but got inf", lambda a: {"norm": a.norm(weight_offset=np.inf)}),
    ("store needs k", lambda a: {"k": None, "store": a.store()}),
    (r"k_cache must .*\[2, 4, 3, 8\]", lambda a: {"store": a.store(k_cache=a(2, 4, 3, 8))}),
    (r"slots must .*\[2, 3\].*\[3\]", lambda a: {"store": a.store(slots=a.indices(3))}),
    ("v and v_cache must be given together", lambda a: {"store": a.store(v=a.v)}),
    ("v_scale needs v", lambda a: {"store": a.store(v_scale=2.0)}),
    ("k_cache is written, so it must not overlap k", lambda a: {"store": a.store(k_cache=a.k)}),
    ("v_cache is written.* overlap k_cache", lambda a: {"store": a.store(v=a.v, v_cache=a.cache)}),
    ("k_scale must be finite and not zero.* 0", lambda a: {"store": a.store(k_scale=0)}),
    ("k_scale must be finite and not zero.* nan", lambda a: {"store": a.store(k_scale=np.nan)}),
    ("k_scale must be finite and not zero.* 1e-60", lambda a: {"store": a.store(k_scale=1e-60)}),
    (
        "v_scale must be finite and not zero.* inf",
        lambda a: {"store": a.store(v=a.v, v_cache=a(2, 4, 2, 8), v_scale=np.inf)},
    ),
]

TYPE_ERRORS = [
    ("q must be a NumPy, PyTorch or CuPy array, but got list", lambda a: {"q": [1.0]}),
    ("q must be a NumPy, PyTorch or CuPy array, but got None", lambda a: {"q": None}),
    ("q must be .* but got int64", lambda a: {"q": a.indices(2, 3, 4, 8)}),
    ("q has the type .*int8", lambda a: {"q": a(2, 3, 4, 8, dtype="int8")}),
    ("k must have the type of q, float32.* float16", lambda a: {"k": a(2, 3, 2, 8, dtype="f2")}),
    ("sin must have the type of cos.* float64", lambda a: {"sin": a(3, 8, dtype="f8")}),
    (
        "eager.* float32, but got float64",
        lambda a: {"rounding": "eager", "cos": a(3, 8, dtype="f8"), "sin": a(3, 8, dtype="f8")},
    ),
    ("positions must be int32 or int64, but got float32", lambda a: {"positions": a(3)}),
    ("positions must be a NumPy.* but got list", lambda a: {"positions": [0, 1, 2]}),
    ("offsets must be an int, but got float", lambda a: {"offsets": 1.0}),
    ("offsets must be an int, but got bool", lambda a: {"offsets": True}),
    ("rotary_dim must be an int, but got float", lambda a: {"rotary_dim": 8.0}),
    ("layout must be one of .* but got 1", lambda a: {"layout": 1}),
    ("out must be a pair", lambda a: {"inplace": False, "out": a.q}),
    ("out must be one array", lambda a: {"k": None, **a.writing(a.q, a.k)}),
    ("norm must be a ropekit.Norm, but got tuple", lambda a: {"norm": (a.weight, a.weight)}),
    ("store must be a ropekit.Store, but got dict", lambda a: {"store": {}}),
    ("k_cache must be an array, but got None", lambda a: {"store": a.store(k_cache=None)}),
    ("q_weight must be an array.* got None", lambda a: {"norm": Norm(None, eps=1e-6)}),
    ("k_weight must be a NumPy.* bool", lambda a: {"norm": a.norm(k_weight=True)}),
    ("out_scale must be a pair", lambda a: a.scaled(2.0)),
    ("out_scale must be a pair.* tuple of 3", lambda a: a.scaled((2.0, 2.0, 2.0))),
    ("k's out_scale must be a number.* bool", lambda a: a.scaled((2.0, True))),
    ("q's out_scale must be float32.* int64", lambda a: a.scaled((a.indices(4), 2.0))),
    ("q's out must be .* int64", lambda a: a.writing(a.indices(2, 3, 4, 8), a(2, 3, 2, 8))),
    ("eps must be a number.* str", lambda a: {"norm": a.norm(eps="1e-6")}),
    ("k_scale must be a NumPy.* list", lambda a: {"store": a.store(k_scale=[1.0, 2.0])}),
    ("slots must be int32 or int64.* float32", lambda a: {"store": a.store(slots=a(2, 3))}),
]


def call_with(arrays, changes):
    valid = {"q": arrays.q, "k": arrays.k, "cos": arrays.table, "sin": arrays.table}
    return ropekit.apply(**{**valid, "layout": "bshd", "inplace": True, **changes})


def test_the_call_that_the_rows_start_from_is_valid(any_kit):
    a = Arrays(any_kit)
    store = a.store(v=a.v, v_cache=a(2, 4, 2, 8))
    assert call_with(a, {"norm": a.norm(), "store": store})[0] is a.q


@pytest.mark.parametrize(
    ("error", "words", "changes"),
    [pytest.param(ValueError, *row, id=row[0]) for row in VALUE_ERRORS]
    + [pytest.param(TypeError, *row, id=row[0]) for row in TYPE_ERRORS],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(any_kit, error, words, changes):
    arrays = Arrays(any_kit)
    changed = changes(arrays)
    with pytest.raises(error, match=words):
        call_with(arrays, changed)
    for array, before in arrays.made:
        assert_same_bits(any_kit.get(array), before)


def test_a_rope_refuses_other_heads_and_16_bit_positions(kit):
    x = kit.put(noise((3, 2, 8)))
    with pytest.raises(
        ValueError, match="head size of q must be the rope's head_dim, 16, but got 8"
    ):
        ropekit.Rope(16, rotary_dim=4)(x, layout="thd")
    for dtype in ("float16", "bfloat16"):
        with pytest.raises(TypeError, match=f"positions must be .* but got {dtype}"):
            ropekit.Rope(8)(x, positions=kit.put([0, 1, 2], dtype))


def test_an_expanded_tensor_is_read_but_never_written(kit):
    x = noise((1, 2, 8))
    expanded = kit.put(x).expand(3, 2, 8)
    rope = ropekit.Rope(8)
    with pytest.raises(ValueError, match=r"q is written.*expanded.*\[0, 8, 1\]"):
        rope(expanded, inplace=True, layout="thd")
    with pytest.raises(ValueError, match=r"out is written.*expanded"):
        rope(kit.put(noise((3, 2, 8))), out=expanded, layout="thd")
    assert_right(
        kit.get(rope(expanded, layout="thd")), rotate_at(np.repeat(x, 3, axis=0), [0, 1, 2])
    )


def test_an_output_may_be_its_input_but_may_not_partly_cover_it(kit):
    x = noise((4, 2, 8))
    buffer, rope = kit.put(x), ropekit.Rope(8)
    with pytest.raises(ValueError, match="out is written, so it must not overlap q"):
        rope(buffer[:3], out=buffer[1:], layout="thd")
    rope(buffer, out=buffer[:], layout="thd")
    assert_right(kit.get(buffer), rotate_at(x, np.arange(4)))


@pytest.mark.parametrize(
    ("shape", "words"),
    [((2**31, 1, 2), "at most 2147483647 tokens"), ((1, 2**17 + 1, 2), "at most 131072 heads")],
)
def test_a_size_past_the_limits_is_refused_at_once(shape, words):
    huge = np.broadcast_to(np.zeros(2, "float32"), shape)
    with pytest.raises(ValueError, match=f"q must have {words}"):
        ropekit.Rope(2)(
            huge,
            layout="thd",
            out=np.lib.stride_tricks.as_strided(np.zeros(2, "f4"), shape, (2**22, 8, 4)),
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "sin", "positions"])
def test_tensors_on_different_devices_are_refused(name):
    arrays = Arrays(Kit("torch", "cuda"))
    stray = {"k": arrays.k, "sin": arrays.table, "positions": arrays.indices(3)}[name].cpu()
    with pytest.raises(ValueError, match=f"{name} must be on the same device.*cuda:0.*cpu"):
        call_with(arrays, {name: stray})


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("junk", [np.ones(3, "int64"), np.array(2.0)], ids=["three", "float"])
@pytest.mark.parametrize("name", ["blocks", "rotary_dim", "rotary_offset"])
def test_an_array_in_place_of_an_int_is_refused_by_name(kit, name, junk, needs_grad):
    x, table = kit.put(np.ones((2, 1, 8), "float32")), kit.put(np.ones((2, 8), "float32"))
    with pytest.raises(TypeError, match=f"{name} must be an int, but got Tensor"):
        ropekit.apply(
            x.requires_grad_(needs_grad),
            cos=table,
            sin=table,
            layout="thd",
            **{name: kit.put(junk)},
        )
