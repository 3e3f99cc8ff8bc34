"""Each form of the norm, with each layout, pairing, window and source of angles."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import PAIRINGS, Exact, assert_right, assert_same_bits, wide

import ropekit

BATCH, LENGTH, HEADS, SIZE = 2, 5, 3, 32
# From "bshd" to each layout. The packed ones join the sequences.
LAYOUTS = {
    "bshd": lambda x: x,
    "bhsd": lambda x: x.transpose(0, 2, 1, 3),
    "sbhd": lambda x: x.transpose(1, 0, 2, 3),
    "bsd": lambda x: x.reshape(BATCH, LENGTH, -1),
    "thd": lambda x: x.reshape(BATCH * LENGTH, -1, SIZE),
    "htd": lambda x: x.reshape(BATCH * LENGTH, -1, SIZE).transpose(1, 0, 2),
}
# The keywords of Norm. A word stands for an array: shared by the heads, flat, or [heads, size].
FORMS = {
    "layer": {"weight": "shared", "kind": "layer"},
    "layer with a bias": {"weight": "shared", "bias": "shared", "kind": "layer"},
    "rms with a bias and an offset": {"weight": "shared", "bias": "shared", "weight_offset": 1.0},
    "layer across heads": {"weight": "flat", "bias": "flat", "kind": "layer", "over": "heads"},
    "per head": {"weight": "shaped", "bias": "shaped", "kind": "layer", "over": "head"},
    "no weight": {"weight": 1},
    "no weight, across heads": {"weight": 1, "over": "heads"},
    "after": {"weight": "shared", "after": True},
    "after, across heads": {"weight": "shaped", "kind": "layer", "over": "heads", "after": True},
    "only k": {"weight": "shared", "q_weight": None},
    "no weight for q": {"weight": "shared", "q_weight": 1},
    "unrotated": {"weight": "shared", "bias": "shared", "kind": "layer", "over": "unrotated"},
    "latent": {"weight": "shared", "q_weight": None, "over": "unrotated"},
}


def normalised(x, weight, bias, channels, *, kind="rms", over="head", weight_offset=0.0, **_):
    """An error in x grows as the norm scales it."""
    group, axes = x.value[..., channels], (-2, -1) if over == "heads" else -1
    mean = group.mean(axes, keepdims=True) if kind == "layer" else 0
    scale = 1 / np.sqrt(np.square(group - mean).mean(axes, keepdims=True) + 0.01)
    weight = weight if isinstance(weight, int) else wide(weight).reshape(-1, len(channels))
    bias = 0 if bias is None else wide(bias).reshape(-1, len(channels))
    gain = scale * (weight + weight_offset)
    spread = np.abs(group).mean(axes, keepdims=True) if kind == "layer" else 0
    value, size = x.value.copy(), x.size.copy()
    value[..., channels] = (group - mean) * gain + bias
    size[..., channels] = (np.abs(group) + spread + size[..., channels]) * np.abs(gain) + abs(bias)
    return Exact(value, size)


def rotated(x, tables, window):
    """Either channel of a pair may take the error of both."""
    if window["rotary_dim"] == 0:
        return x
    y = reference.rotate(x, *tables, **window)
    carried = reference.rotate(x.size, *tables, **window).size
    return Exact(y.value, y.size + carried)


def check_call(kit, form, dtype, layout, source, window, inplace):
    start, width = window["rotary_offset"] % SIZE, window["rotary_dim"]
    skipped = range(start, start + width) if form.get("over") == "unrotated" else ()
    channels = [channel for channel in range(SIZE) if channel not in skipped]
    options = {key: value for key, value in form.items() if key not in ("weight", "bias")}
    tables = reference.cos_sin(np.arange(LENGTH), reference.frequencies(width))

    inputs, wanted, keywords = [], [], {**options, "eps": 0.01}
    for name, heads in (("q", HEADS), ("k", 2)):
        inputs.append(noise((BATCH, LENGTH, heads, SIZE), dtype) + np.array(0.5, dtype))
        size = len(channels)
        shapes = {"shared": (size,), "flat": (heads * size,), "shaped": (heads, size)}
        parameters = []
        for seed, part in enumerate(("weight", "bias")):
            given = form.get(f"{name}_{part}", form.get(part))
            parameters.append(
                noise(shapes[given], dtype, seed + heads) if given in shapes else given
            )
            keywords[f"{name}_{part}"] = kit.put(parameters[-1]) if given in shapes else given
        x = Exact(wide(inputs[-1]), np.zeros(inputs[-1].shape))
        if parameters[0] is None:
            x = rotated(x, tables, window)
        elif form.get("after"):
            x = normalised(rotated(x, tables, window), *parameters, channels, **options)
        else:
            x = rotated(normalised(x, *parameters, channels, **options), tables, window)
        wanted.append(Exact(*map(LAYOUTS[layout], x)))

    arrays = [kit.put(LAYOUTS[layout](x)) for x in inputs]
    call = {"layout": layout, "inplace": inplace, "norm": ropekit.Norm(**keywords)}
    if "t" in layout:
        call["cu_seqlens"] = kit.put(np.arange(BATCH + 1) * LENGTH)
    if source == "rope":
        found = ropekit.Rope(SIZE, **window)(*arrays, **call)
    else:
        given = dict(zip(("cos", "sin"), map(kit.put, tables), strict=True)) if width else {}
        found = ropekit.apply(*arrays, **given, **window, **call)
    for y, exact in zip(found, wanted, strict=True):
        assert_right(kit.get(y), exact)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_combines_with_every_layout_window_and_source(any_kit, name):
    form, random = FORMS[name], np.random.default_rng(list(name.encode()))
    dtypes = [d for d in reference.DTYPES if (any_kit.name, d) != ("cupy", "bfloat16")]
    windows = [(16, 0), (16, -16), (8, 6), (0, 0)] + [(SIZE, 0)] * (form.get("over") != "unrotated")
    for layout in LAYOUTS:
        for width, offset in windows:
            pairing = str(random.choice(PAIRINGS))
            window = {"pairing": pairing, "rotary_dim": width, "blocks": int(random.integers(1, 3))}
            window["rotary_offset"] = offset % SIZE if layout == "bsd" else offset
            source = "rope" if layout == "bsd" else random.choice(["rope", "tables"])
            inplace = pairing != "interleaved_to_half" and bool(random.integers(2))
            check_call(any_kit, form, str(random.choice(dtypes)), layout, source, window, inplace)


def test_the_number_one_is_a_weight_as_a_float_too(any_kit):
    x, rope = any_kit.put(noise((3, 2, 8))), ropekit.Rope(8)
    found, wanted = (rope(x, layout="thd", norm=ropekit.Norm(w, eps=0.01)) for w in (1.0, 1))
    assert_same_bits(any_kit.get(found), any_kit.get(wanted))


def test_latent_attention_is_one_call_with_its_cache_write(any_kit):
    q, k, weight = noise((4, 3, 24)), noise((4, 1, 40)), noise((32,))
    cache, slots = any_kit.put(np.zeros((2, 2, 1, 40), "float32")), np.array([3, 0, 2, 1])
    found, _ = ropekit.Rope(8, rotary_offset=-8)(
        any_kit.put(q),
        any_kit.put(k),
        norm=ropekit.Norm(None, any_kit.put(weight), eps=0.01, over="unrotated"),
        store=ropekit.Store(cache, any_kit.put(slots)),
    )
    window = {"rotary_dim": 8, "rotary_offset": -8}
    assert_right(any_kit.get(found), reference.rotate_at(q, np.arange(4), **window))
    rows = any_kit.get(cache).reshape(4, 1, 40)[slots]
    assert_right(rows[..., :32], reference.normalise(k[..., :32], weight, eps=0.01))
    assert_right(rows[..., 32:], reference.rotate_at(k[..., 32:], np.arange(4)))


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd", "htd"])
@pytest.mark.parametrize(("batch", "width"), [(1, 8), (BATCH, 16)])
def test_each_head_may_have_its_own_table(any_kit, layout, batch, width):
    x, window = noise((BATCH, LENGTH, HEADS, SIZE)), {"rotary_dim": 16, "rotary_offset": 8}
    cos, sin = noise((2, batch, LENGTH + 2, HEADS, width))
    call = {"cos": any_kit.put(cos), "sin": any_kit.put(sin), "layout": layout, "offsets": 2}
    if "t" in layout:
        call["cu_seqlens"] = any_kit.put(np.arange(BATCH + 1) * LENGTH)
    found = ropekit.apply(any_kit.put(LAYOUTS[layout](x)), **call, **window)
    exact = reference.rotate(x[..., None, :], cos[:, 2:], sin[:, 2:], **window)
    assert_right(any_kit.get(found), Exact(*(LAYOUTS[layout](part[..., 0, :]) for part in exact)))
