"""`Rope.project`. On Hopper the calls of many tokens are one kernel, and elsewhere two steps."""

import numpy as np
import pytest
from kits import noise
from reference import Exact, assert_right, assert_same_bits, normalise, passing, rotate_at, wide

import ropekit

HEADS = (16, 8)
TOKENS = 4200  # enough to be one kernel, with a hidden size of LONG_ROW
HIDDEN = 64
LONG_ROW = 1024


def fuses(kit):
    """Whether this is a Hopper GPU, and this build has the kernel for it."""
    if kit.device == "cpu" or ropekit.info()["cutlass"] is None:
        return False
    return pytest.importorskip("torch").cuda.get_device_capability()[0] == 9


def tokens_on(kit):
    return TOKENS if kit.device == "cuda" else 130  # enough for the extension to be asked


def coarse(shape, dtype):
    """-1, 0 or 1. A product of such matrices is exact, even where it is rounded to bfloat16."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def put_matrix(kit, matrix):
    """On a GPU, zeros lengthen the rows: the product is the same, and the plan fuses it."""
    zeros = np.zeros((*matrix.shape[:-1], LONG_ROW - HIDDEN), matrix.dtype)
    return kit.put(np.concatenate([matrix, zeros], -1) if kit.device == "cuda" else matrix)


def product_of(x, weight, bias=0.0, heads=HEADS):
    qkv = (wide(x) @ wide(weight).T + wide(bias)).reshape(
        *x.shape[:-1], heads[0] + 2 * heads[1], -1
    )
    return np.split(qkv, np.cumsum(heads), axis=-2)


@pytest.mark.parametrize(
    ("batch", "head_dim", "window"),
    [
        (False, 128, {}),
        (True, 64, {"pairing": "interleaved"}),
        (True, 256, {"rotary_dim": 64}),
    ],
)
def test_q_k_and_v_are_those_of_the_formula(any_kit, batch, head_dim, window):
    kit, count, rows = any_kit, tokens_on(any_kit), 32 * head_dim
    tokens = (2, count // 2) if batch else (count,)
    x, weight, bias = (coarse(s, "float16") for s in ((*tokens, HIDDEN), (rows, HIDDEN), (rows,)))
    gain = noise((head_dim,), "float16")
    norm = ropekit.Norm(kit.put(gain), kit.put(-gain), eps=1e-6)
    arguments = put_matrix(kit, x), put_matrix(kit, weight)
    options = {"heads": HEADS, "bias": kit.put(bias), "offsets": 70000, "norm": norm}
    rope = ropekit.Rope(head_dim, **window)
    assert rope.can_fuse(*arguments, **options) == fuses(kit)
    found = [kit.get(result) for result in rope.project(*arguments, **options)]

    q, k, v = product_of(x, weight, bias)
    positions = 70000 + np.arange(tokens[-1])
    for result, heads, factor in zip(found, (q, k), (gain, -gain), strict=False):
        exact = rotate_at(normalise(heads, factor, eps=1e-6), positions, **window)
        assert_right(result, exact, share=2e-6)
    assert found[2].dtype == x.dtype
    np.testing.assert_array_equal(found[2], v)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e4m3fn"])
def test_k_and_v_go_to_their_slots_and_padding_to_none(kit, cache_dtype):
    count = tokens_on(kit)
    x, weight = coarse((count, HIDDEN), "bfloat16"), coarse((4096, HIDDEN), "bfloat16")
    random = np.random.default_rng(0)
    positions, slots = random.integers(1 << 20, size=count), random.permutation(count + 6)[:count]
    slots[[1, -1]] = -1
    before = noise((count // 2 + 3, 2, 8, 128), cache_dtype)
    caches, scales = [kit.put(before), kit.put(before)], np.linspace(0.5, 2, 8, dtype="float32")
    store = ropekit.Store(
        caches[0], kit.put(slots), v_cache=caches[1], k_scale=kit.put(scales), v_scale=0.25
    )
    rope, arguments = ropekit.Rope(128), (put_matrix(kit, x), put_matrix(kit, weight))
    options = {"heads": HEADS, "positions": kit.put(positions), "store": store}
    assert rope.can_fuse(*arguments, **options) == fuses(kit)
    assert_same_bits(kit.get(caches[0]), before)
    found, *others = rope.project(*arguments, **options)
    assert others == [None, None] and caches[0]._version > 0 and caches[1]._version > 0

    q, k, v = product_of(x, weight)
    assert_right(kit.get(found), passing(rotate_at(q, positions), q, slots < 0), share=2e-6)
    used = slots >= 0
    exacts = rotate_at(k, positions), Exact(v, np.zeros_like(v))
    for cache, (value, size), scale in zip(caches, exacts, (scales[:, None], 0.25), strict=True):
        rows, old = (pages.reshape(-1, 8, 128) for pages in (kit.get(cache), before))
        assert_right(rows[slots[used]], Exact(value[used] / scale, size[used] / scale), share=2e-6)
        assert_same_bits(np.delete(rows, slots[used], 0), np.delete(old, slots[used], 0))


def test_packed_sequences_start_at_their_offsets(kit):
    count = tokens_on(kit)
    x, weight = coarse((count, HIDDEN), "bfloat16"), coarse((4096, HIDDEN), "bfloat16")
    q, _, _ = ropekit.Rope(128).project(
        put_matrix(kit, x),
        put_matrix(kit, weight),
        heads=HEADS,
        cu_seqlens=kit.put([0, 3, count]),
        offsets=kit.put([50, 7]),
    )
    positions = np.concatenate([50 + np.arange(3), 7 + np.arange(count - 3)])
    assert_right(kit.get(q), rotate_at(product_of(x, weight)[0], positions), share=2e-6)


def test_a_bad_slot_is_reported(kit):
    count = tokens_on(kit)
    x, weight = (
        put_matrix(kit, noise((count, HIDDEN), "bfloat16")),
        put_matrix(kit, noise((4096, HIDDEN), "bfloat16")),
    )
    k_cache, v_cache = (kit.put(np.zeros((count, 1, 8, 128)), "bfloat16") for _ in "kv")
    store = ropekit.Store(k_cache, kit.put(np.arange(count) + 1), v_cache=v_cache)
    with kit.faults(IndexError, f"slot {count} "):
        ropekit.Rope(128).project(x, weight, heads=HEADS, store=store)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "tokens", "norm"),
    [
        ("float32", 128, TOKENS, {}),
        ("float16", 96, TOKENS, {}),
        ("float16", 128, TOKENS, {"over": "heads"}),
        ("float16", 128, 3, {}),
        ("float16", 128, 0, {}),
    ],
)
def test_a_call_that_is_not_fused_still_works(kit, dtype, head_dim, tokens, norm):
    tokens = min(tokens, tokens_on(kit))
    x, weight = coarse((tokens, HIDDEN), dtype), coarse((32 * head_dim, HIDDEN), dtype)
    rope, arguments = ropekit.Rope(head_dim), (put_matrix(kit, x), put_matrix(kit, weight))
    options = {"heads": HEADS, "norm": ropekit.Norm(1, 1, eps=1e-6, **norm)}
    assert not rope.can_fuse(*arguments, **options)
    found = kit.get(rope.project(*arguments, **options)[0])
    q = (wide(x) @ wide(weight).T).reshape(tokens, 32, head_dim)[:, :16]
    ones = np.ones(16 * head_dim if norm else head_dim)
    assert_right(found, rotate_at(normalise(q, ones, eps=1e-6), np.arange(tokens)), share=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_one_kernel_is_as_close_to_float64_as_two_steps(seed):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    head_dim, dtype = (64, 128, 256)[seed % 3], (torch.bfloat16, torch.float16)[seed % 2]
    rope, positions = ropekit.Rope(head_dim), random.integers(1 << 20, size=5000)
    gain = torch.rand(head_dim, device="cuda").add(0.5).to(dtype)
    norm = ropekit.Norm(gain, gain, eps=1e-6)
    for _ in range(20):
        tokens = int(random.integers(1000, 5000))
        hidden = 8 * int(random.integers(100, 256 if head_dim == 256 else 512))
        heads = tuple(int(random.integers(1, most // head_dim)) for most in (8192, 2048))
        x = torch.randn(tokens, hidden, device="cuda", dtype=dtype)
        weight = torch.randn((heads[0] + 2 * heads[1]) * head_dim, hidden, device="cuda") / 32
        weight, where = weight.to(dtype), torch.tensor(positions[:tokens], device="cuda")
        if rope.can_fuse(x, weight, heads=heads, positions=where, norm=norm):
            break
    else:
        assert torch.cuda.get_device_capability()[0] != 9 or ropekit.info()["cutlass"] is None
        pytest.skip("needs a Hopper GPU, and a build with CUTLASS")

    fused = rope.project(x, weight, heads=heads, positions=where, norm=norm)
    q, k, v = (x @ weight.T).unflatten(1, (-1, head_dim)).split([*heads, heads[1]], 1)
    stepwise = (*rope(q, k, positions=where, norm=norm), v)
    rows = np.unique([0, tokens - 1, *random.integers(tokens, size=200)])
    exact = (x[rows].double() @ weight.double().T).unflatten(1, (-1, head_dim)).cpu().numpy()
    exact = np.split(exact, np.cumsum(heads), 1)
    for i in (0, 1):
        normalised = normalise(exact[i], gain.double().cpu().numpy(), eps=1e-6)
        exact[i] = rotate_at(normalised, positions[rows]).value

    for wanted, one, two, limit in zip(exact, fused, stepwise, (0.8, 0.8, 1.01), strict=True):
        errors = [np.linalg.norm(y[rows].double().cpu().numpy() - wanted) for y in (one, two)]
        # One rounding in place of two leaves 0.71 of the error. v has one either way, and differs
        # only by the order of its sum.
        assert errors[0] <= limit * errors[1]


X, WEIGHT, CACHE, SLOTS = noise((3, 8)), noise((16, 8)), noise((2, 2, 1, 4)), np.arange(3)


@pytest.mark.parametrize("method", ["project", "can_fuse"])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": X.tolist()}, TypeError, "x must be a NumPy, PyTorch or CuPy array"),
        ({"x": X[0]}, ValueError, r"x must have shape \[tokens, hidden\]"),
        ({"x": X.astype("int64"), "weight": WEIGHT.astype("int64")}, TypeError, "x must be float"),
        ({"weight": WEIGHT.T}, ValueError, r"weight must have shape \[16, 8\].*\[8, 16\]"),
        ({"weight": wide(WEIGHT)}, TypeError, "weight must have the type of x, float32"),
        ({"weight": None}, TypeError, "weight must be"),
        ({"bias": noise((1,))}, ValueError, r"bias must have shape \[16\]"),
        ({"heads": 2}, TypeError, "heads must be a pair"),
        ({"heads": (2.0, 1)}, TypeError, "heads must be an int"),
        ({"heads": (4, 0)}, ValueError, "heads must be positive"),
        ({"norm": 1}, TypeError, "norm must be a ropekit.Norm"),
        ({"store": CACHE}, TypeError, "store must be a ropekit.Store"),
        ({"store": ropekit.Store(CACHE, SLOTS)}, ValueError, "must have a v_cache"),
        ({"store": ropekit.Store(CACHE, SLOTS, v=X, v_cache=CACHE)}, ValueError, "must have no v"),
    ],
)
def test_bad_input_is_named(method, change, error, words):
    with pytest.raises(error, match=words):
        getattr(ropekit.Rope(4), method)(**{"x": X, "weight": WEIGHT, "heads": (2, 1), **change})


def test_info_gives_the_release_of_cutlass_or_none():
    release = ropekit.info()["cutlass"]
    assert release is None or [int(part) for part in release.split(".")] >= [4, 2]
