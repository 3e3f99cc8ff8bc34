"""The documented bounds, and the bits that must repeat."""

import functools

import numpy as np
import pytest
import reference
from kits import noise, run_python
from reference import DTYPES, assert_right, assert_same_bits, rotate, rounded, ulp, wide

import ropekit

CORRECTLY_ROUNDED = {"bfloat16": 0.999, "float16": 0.995}
TRAINED = {"original_max_position_embeddings": 4096}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0, "max_position_embeddings": 4096},
    {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, **TRAINED},
    {
        "rope_type": "longrope",
        "factor": 32.0,
        "short_factor": [1.0] * 16,
        "long_factor": list(range(1, 17)),
        **TRAINED,
    },
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]


@functools.cache
def far_tables(rope):
    """Positions of every magnitude up to 2^31, in both directions, with their cos and sin."""
    drawn = np.exp2(np.random.default_rng(0).uniform(0, 31, 500)).astype("int64")
    positions = np.concatenate([drawn, -drawn[:50], 2**31 - np.arange(50)])
    return positions, *reference.cos_sin(positions, rope.frequencies())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rope",
    [
        ropekit.Rope(128),
        ropekit.Rope(128, inv_freq=np.linspace(1, 0.01, 64), pairing="interleaved"),
    ],
    ids=["theta", "inv_freq"],
)
def test_the_bounds_hold_up_to_position_2_31(kit, rope, dtype):
    positions, cos, sin = far_tables(rope)
    x = noise((len(positions), 4, 128), dtype)
    exact = rotate(x, cos, sin, pairing=rope.pairing)
    result = kit.get(rope(kit.put(x), positions=kit.put(positions)))
    found = wide(result)
    if dtype in CORRECTLY_ROUNDED:
        assert np.mean(found == rounded(exact.value, dtype)) >= CORRECTLY_ROUNDED[dtype]
        # Each element is the one rounding of a value that meets float32's bound.
        assert_right(result, exact)
        bound = ulp(1.0, dtype) * exact.size
    elif dtype == "float32":
        bound = 1e-6 * exact.size
    else:
        angles = np.empty((len(positions), 1, 128))
        for channels in reference.pair_channels(128, rope.pairing)[1]:
            angles[:, 0, channels] = np.abs(positions[:, None]) * rope.frequencies()
        bound = (1e-12 + angles * 2.0**-50) * exact.size
    assert np.max(np.abs(found - exact.value) / bound) <= 1


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_every_scaling_is_exact_far_out(kit, scaling):
    rope, length = ropekit.Rope(32, scaling=scaling), 2**20
    x, positions = noise((2, 3, 32)), [131_071, 1_048_575]
    cos, sin = np.multiply(
        reference.cos_sin(positions, rope.frequencies(length)), rope.attention_factor
    )
    found = rope(kit.put(x), positions=kit.put(positions), seq_len=length)
    assert_right(kit.get(found), rotate(x, cos, sin))


def test_casting_the_model_and_autocast_leave_the_angles_exact(kit):
    torch = kit.module
    model = torch.nn.Linear(1, 1)
    model.rope = ropekit.Rope(128)
    model.to(torch.bfloat16)
    x, position = kit.put(np.eye(128)[None, 1:2], "float32"), kit.put([4095])
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(kit.device, torch.bfloat16):
            rotated, (cos, _) = model.rope(x, positions=position), model.rope.tables(position)
    finally:
        torch.set_float32_matmul_precision(precision)
    assert [rotated[0, 0, 1].item(), cos[0, 1].item()] == pytest.approx([-0.742366] * 2, abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_cos_and_sin_give_two_rounded_products_and_one_rounded_sum(kit, dtype):
    real = "float64" if dtype == "float64" else "float32"
    x, (cos, sin) = noise((33, 3, 72), dtype), noise((2, 33, 72), real)
    partners = np.concatenate([-x[..., 36:], x[..., :36]], axis=-1)
    wanted = x.astype(real) * cos[:, None] + partners.astype(real) * sin[:, None]
    found = ropekit.apply(kit.put(x), cos=kit.put(cos), sin=kit.put(sin), layout="thd")
    assert_same_bits(kit.get(found), wanted.astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_eager_rounding_has_pytorchs_bits(kit, dtype, pairing):
    torch = kit.module
    x = kit.put(noise((2, 4, 33, 72), dtype))
    cos, sin = kit.put(noise((2, 2, 33, 72), dtype))
    if pairing == "half":
        partners = torch.cat([-x[..., 36:], x[..., :36]], -1)
    else:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    found = ropekit.apply(x, cos=cos, sin=sin, layout="bhsd", pairing=pairing, rounding="eager")
    assert_same_bits(kit.get(found), kit.get(x * cos[:, None] + partners * sin[:, None]))


def test_every_instruction_set_gives_the_same_bits():
    code = """
        import hashlib, itertools, ml_dtypes, numpy as np, ropekit
        digest, random = hashlib.sha256(), np.random.default_rng(0)
        for dtype, pairing, rounding in itertools.product(
            ["float32", "float16", "bfloat16", "float64"],
            ["half", "interleaved", "interleaved_to_half"],
            ["once", "eager"],
        ):
            x, cos, sin = random.standard_normal((3, 50, 3, 78)).astype(dtype)
            tables = {"cos": cos[:, 0], "sin": sin[:, 0], "rounding": rounding}
            digest.update(ropekit.apply(x, layout="thd", **tables, pairing=pairing).tobytes())
        print(ropekit.info()["cpu_isa"], digest.hexdigest())
    """
    compiled = ropekit.info()["cpu_isas"]
    used, digests = zip(
        *(run_python(code, ROPEKIT_CPU_ISA=isa).split() for isa in compiled), strict=True
    )
    assert len(set(digests)) == 1
    # The variable is a cap, so a CPU without an instruction set stays at its best one.
    best = compiled.index(used[-1])
    assert list(used) == [compiled[min(index, best)] for index in range(len(compiled))]


@pytest.mark.parametrize("weights", [None, 128, 12 * 128], ids=["plain", "per head", "across"])
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_token_has_the_same_bits_in_a_batch_of_any_size(kit, weights, pairing, dtype):
    """On a GPU, these sizes and the two kinds of offset reach every launch plan."""
    rope, x = ropekit.Rope(128, pairing=pairing), kit.put(noise((4000, 12, 128), dtype))
    norm = weights and ropekit.Norm(kit.put(noise((weights,), dtype)), eps=1e-6, weight_offset=1)
    whole = kit.get(rope(x, norm=norm, layout="thd"))
    for first, count in [(3999, 1), (100, 7), (300, 64)]:
        for offsets in (first, kit.put(np.array([first]))):
            part = rope(x[first : first + count], offsets=offsets, norm=norm, layout="thd")
            assert_same_bits(kit.get(part), whole[first : first + count])
