"""Seeded models with known positions, and ports of them that each make one mistake."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from porting import TRAINED, Port, cast

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, TRAINED: 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclass
class Model:
    port: Port  # a right one
    config: dict

    @property
    def positions(self):
        given = self.port.positions
        return self.port.first_position + np.arange(self.port.tokens) if given is None else given


@dataclass
class Mistake:
    port: Port  # the settings that are in effect
    name: str  # the kind of finding, or the setting that differs
    before: np.ndarray
    after: np.ndarray


def text_and_image(before, height, width, after, start=0):
    """Qwen2-VL's positions: text counts on all three axes, and an image lies at one time."""
    image = before + np.indices((1, height, width)).reshape(3, -1)
    text = [np.tile(x, (3, 1)) for x in (np.arange(before), image.max() + 1 + np.arange(after))]
    return start + np.hstack([text[0], image, text[1]])


def in_runs(counts):
    return np.repeat(np.arange(len(counts)), counts).tolist()


def in_cycles(counts):
    return [i % 3 if i < 3 * counts[i % 3] else 0 for i in range(sum(counts))]


def qwen2_vl(positions, **settings):
    port = Port(theta=1e6, tokens=positions.shape[1], positions=positions, **settings)
    port.axes = in_runs([16, 24, 24])
    config = {"model_type": "qwen2_vl_text", "hidden_size": 512, "num_attention_heads": 4}
    scaling = {"type": "mrope", "mrope_section": [16, 24, 24]}
    return Model(port, config | {"rope_theta": 1e6, "rope_scaling": scaling})


def random_model(seed, several_axes):
    rng = np.random.default_rng(seed)
    usual = {
        "heads": int(rng.choice([2, 4, 8])),
        "dtype": str(rng.choice(["bfloat16", "bfloat16", "float16", "float32"])),
        "eager": rng.random() < 0.5,
        "activations": str(rng.choice(["normal", "real"])),
        "seed": seed,
    }
    if not several_axes:
        family, pairing = [("llama", "half"), ("cohere", "interleaved")][rng.integers(2)]
        size, theta = int(rng.choice([64, 128])), float(rng.choice([1e4, 1e5, 5e5, 1e6]))
        start = 0 if rng.random() < 0.5 else int(rng.integers(4000))
        tokens = int(rng.choice([32, 64, 300]))
        port = Port(size, tokens, pairing=pairing, theta=theta, first_position=start, **usual)
        if rng.random() < 0.25:
            port.scaling = LLAMA3
        config = {"model_type": family, "head_dim": size, "rope_theta": theta}
        return Model(port, config | {"rope_scaling": port.scaling})

    height, width, text = map(int, rng.integers(4, 10, 3))
    family = rng.integers(5)
    if family < 2:
        positions = text_and_image(text, height, width, 12, int(rng.choice([0, 700])))
        model = qwen2_vl(positions, **usual)
        if family == 1:
            model.port = replace(model.port, theta=5e6, axes=in_cycles([24, 20, 20]))
            scaling = {"rope_type": "default", "mrope_section": [24, 20, 20]}
            model.config = {"model_type": "qwen3_vl_text", "head_dim": 128, "rope_theta": 5e6}
            model.config["rope_scaling"] = scaling
        return model
    pairing, positions = "interleaved", np.indices((3, height, width)).reshape(3, -1)
    widths, config = (44, 42, 42), {"_class_name": "WanTransformer3DModel"}
    if family == 3:  # Flux's text tokens are at position 0
        positions = np.hstack([np.zeros((3, text), int), positions[:, : height * width]])
        widths, config = (16, 56, 56), {"_class_name": "FluxTransformer2DModel"}
    if family == 4:
        pairing, positions = "half", positions[1:, : height * width]
        widths, config = (40, 40), {"model_type": "qwen2_5_vl_vision", "hidden_size": 1280}
    port = Port(sum(widths), positions.shape[1], pairing=pairing, positions=positions, **usual)
    return Model(replace(port, widths=widths, axes=in_runs([w // 2 for w in widths])), config)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)


def through_fp8(y, scale, dtype):
    return cast(cast(np.clip(y / scale, -448, 448), ml_dtypes.float8_e4m3fn) * scale, dtype)


def to_adjacent(x):
    return x.reshape(*x.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(x.shape)


ANY_AXES = ["theta", "pairing", "reversed", "missing_minus", "overwritten_input", "applied_twice"]
ANY_AXES += ["some heads", "some tokens", "fp8", "norm before", "norm after"]
ONE_AXIS = [*ANY_AXES, "reciprocal_frequencies", "scaling", "cos_sin_swapped", "rotary_dim"]
SEVERAL_AXES = [*ANY_AXES, *["position_axes_swapped", "wrong_sections", "one_axis"] * 2]


def plant(model, mistake):
    port, rng = model.port, np.random.default_rng(model.port.seed)
    x, name = port.inputs(), mistake.split()[0].replace("some", "partly_rotated")
    changes = {
        "theta": {"theta": port.theta * rng.choice([0.1, 4])},
        "pairing": {"pairing": "half" if port.pairing == "interleaved" else "interleaved"},
        "reversed": {"sign": -1},
        "cos_sin_swapped": {"swapped": True},
        "missing_minus": {"formula": mistake},
        "overwritten_input": {"formula": mistake},
        "rotary_dim": {"rotary_dim": port.head_dim // 2},
        "reciprocal_frequencies": {"theta": 1 / port.theta, "scaling": {"rope_type": "default"}},
        "scaling": {"scaling": {"rope_type": "linear", "factor": 4.0}},
    }.get(mistake, {})
    if mistake == "scaling" and port.scaling == LLAMA3:
        changes = {"scaling": {"rope_type": "default"}}
    if mistake == "position_axes_swapped":
        last = max(port.axes)
        changes = {"axes": [{last: last - 1, last - 1: last}.get(a, a) for a in port.axes]}
    elif mistake == "wrong_sections" and port.widths:
        widths = (32, 48) if len(port.widths) == 2 else (32, 48, 48)
        changes = {"widths": widths, "axes": in_runs([w // 2 for w in widths])}
    elif mistake == "wrong_sections":
        changes = {"axes": in_runs([24, 20, 20])}
    elif mistake == "one_axis":
        changes = {"axes": None, "positions": None, "widths": ()}
    wrong = replace(port, **changes)

    weights = cast(rng.uniform(0.5, 2, port.head_dim), port.dtype)
    y = wrong.rotate(x)
    if mistake == "applied_twice":
        y = wrong.rotate(y)
    elif mistake == "some heads":
        y[:, port.heads // 2 :] = x[:, port.heads // 2 :]
    elif mistake == "some tokens":
        y[-4:] = x[-4:]
    elif mistake == "fp8":
        y = through_fp8(
            y, rng.choice([1, abs(y).max() / 448]) if abs(y).max() < 448 else 16, port.dtype
        )
    elif mistake == "norm before":
        y = wrong.rotate(cast(weights * cast(rms_norm(x), port.dtype), port.dtype))
    elif mistake == "norm after":
        y = cast(weights * rms_norm(y), port.dtype)
    return Mistake(wrong, name, x, y)


def in_float32_steps(port, x):
    """As ggml does, each pair's angle is the last one's times a ratio, all in float32."""
    if port.axes or port.scaling["rope_type"] != "default":
        return replace(port, eager=True).rotate(x)
    angles = [np.float32(port.first_position + np.arange(port.tokens))]
    while len(angles) < port.rotary_dim // 2:
        angles.append(angles[-1] * np.float32(port.theta ** (-2 / port.rotary_dim)))
    stepped = replace(port, eager=False)
    stepped.angles = lambda: np.stack(angles, axis=1).astype(float)
    return stepped.rotate(x)


def truncated(port, x):
    """Cuts float32 results to bfloat16, instead of rounding them."""
    y = replace(port, dtype="float32", eager=True).rotate(x).astype(np.float32)
    return (y.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(float)


HONEST = [
    lambda port, x: replace(port, eager=False).rotate(x),
    lambda port, x: replace(port, eager=True).rotate(x),
    lambda port, x: replace(port, eager=True, dtype="bfloat16").rotate(x),
    in_float32_steps,
    truncated,
]


def write_dump(folder, right, before, after, dtype=None):
    """With the tables of ``right``. k is the last head, and q all of them."""
    exact = replace(right, eager=False).angles()
    spread = (lambda x: np.tile(x, 2)) if right.pairing == "half" else (lambda x: x.repeat(2, 1))
    files = {f.__name__: right.amplitude * spread(f(exact)) for f in (np.cos, np.sin)}
    files |= {"q_normed": before, "q_roped": after}
    files |= {"k_normed": before[:, -1], "k_roped": after[:, -1]}
    Path(folder).mkdir(exist_ok=True)
    for name, values in files.items():
        values.astype(dtype or right.dtype).tofile(Path(folder, f"{name}.bin"))
    return f"{folder} --head-dim {right.head_dim} --pairing {right.pairing} --dtype {right.dtype}"


def write_model(model):
    Path("config.json").write_text(json.dumps(model.config))
    np.save("positions.npy", model.positions)
