"""Tensors as a porter would dump them, from formulas that share nothing with ropekit."""

from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401
import numpy as np

TRAINED = "original_max_position_embeddings"


def cast(values, dtype):
    return np.asarray(values).astype(dtype).astype(np.float64)


@dataclass
class Port:
    head_dim: int = 128
    tokens: int = 64
    heads: int = 4
    pairing: str = "half"
    rotary_dim: int | None = None
    rotary_offset: int = 0
    blocks: int = 1
    theta: float = 10000.0
    scaling: dict = field(default_factory=lambda: {"rope_type": "default"})
    amplitude: float = 1.0
    sign: int = 1
    first_position: int = 0
    positions: np.ndarray | None = None
    axes: list | None = None  # each pair's; positions are then [axes, tokens]
    widths: tuple = ()  # the frequencies restart in each run of channels
    swapped: bool = False
    dtype: str = "bfloat16"
    eager: bool = False  # float32 angles, then tables and products in the data's type
    rounded: tuple = ()  # a type, then any of "positions", "frequencies", "angles"
    activations: str = "normal"
    formula: str = "right"  # or "missing_minus", "overwritten_input"
    noise: float = 0.0
    seed: int = 0

    def __post_init__(self):
        self.rotary_dim = self.rotary_dim or self.head_dim

    def frequencies(self):
        width, scaling = self.rotary_dim, self.scaling
        if self.widths:
            return np.concatenate([self.theta ** (-np.arange(0, w, 2) / w) for w in self.widths])
        pair = np.arange(width // 2)
        base = self.theta ** (-2 * pair / width)
        factor = scaling.get("factor", 1)
        if scaling["rope_type"] == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((scaling[TRAINED] * base / (2 * np.pi) - low) / (high - low), 0, 1)
            return base * (kept + (1 - kept) / factor)
        if scaling["rope_type"] == "yarn":
            turns = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
            low, high = (
                width * np.log(scaling[TRAINED] / (2 * np.pi * turns)) / (2 * np.log(self.theta))
            )
            if scaling.get("truncate", True):
                low, high = np.floor(low), np.ceil(high)
            low, high = max(low, 0), min(high, width - 1)
            divided = np.clip((pair - low) / (high - low), 0, 1)
            return base * (1 - divided + divided / factor)
        if scaling["rope_type"] == "longrope":
            return base / np.array(scaling["short_factor"])
        return base / factor * (pair < scaling.get("partial_rotary_factor", 1) * width // 2)

    def angles(self):
        def kept(part, values):
            if part in self.rounded:
                return cast(values, self.rounded[0])
            return cast(values, "float32") if self.eager else values

        positions = self.first_position + np.arange(self.tokens)
        positions = kept("positions", positions if self.positions is None else self.positions)
        positions = positions[:, None] if positions.ndim == 1 else positions[self.axes].T
        return kept("angles", positions * kept("frequencies", self.frequencies()))

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        x = rng.standard_normal((self.tokens, self.heads, self.head_dim))
        if self.activations == "real":  # biased and uneven channels, outliers, a huge first token
            x = x * rng.lognormal(0, 0.7, self.head_dim) + rng.standard_normal(x.shape[1:])
            x[..., rng.choice(self.head_dim, 3)] += rng.choice([-60, 40, 150], 3)
            x[..., rng.choice(self.head_dim, 4)] *= 1e-3
            x[0] *= 20
        return cast(x, self.dtype)

    def rotate(self, x):
        def kept(values):
            return cast(values, self.dtype) if self.eager else values

        angles = self.sign * self.angles()[:, None]
        cos, sin = (kept(self.amplitude * f(angles)) for f in (np.cos, np.sin))
        if self.swapped:
            cos, sin = sin, cos
        window = self.rotary_offset + np.arange(self.rotary_dim)
        halves = window.reshape(self.blocks, 2, -1).transpose(1, 0, 2).reshape(2, -1)
        neighbours = window.reshape(-1, 2).T
        p, q = halves if self.pairing == "half" else neighbours
        u, v = neighbours if self.pairing == "interleaved" else halves
        y = x.copy()
        minus = 1 if self.formula == "missing_minus" else -1
        y[..., u] = kept(x[..., p] * cos) + minus * kept(x[..., q] * sin)
        first = cast(y[..., u], self.dtype) if self.formula == "overwritten_input" else x[..., p]
        y[..., v] = kept(x[..., q] * cos) + kept(first * sin)
        noise = np.random.default_rng(self.seed + 1).standard_normal(y.shape)
        return cast(y + self.noise * noise, self.dtype)

    def tensors(self):
        x = self.inputs()
        return x, self.rotate(x)

    def mistakes_in(self, found):
        """The settings that a diagnosis states, and gets wrong."""
        exact = ("pairing", "rotary_dim", "rotary_offset", "blocks", "sign", "first_position")
        wrong = [key for key in exact if found[key] not in (None, getattr(self, key))]
        for key, tolerance in (("theta", 0.02), ("amplitude", 0.01)):
            if found[key] is not None and abs(found[key] / getattr(self, key) - 1) > tolerance:
                wrong.append(key)
        scaling = found["scaling"] or {"rope_type": self.scaling["rope_type"]}
        if scaling["rope_type"].replace("per_pair", "longrope") != self.scaling["rope_type"]:
            wrong.append("scaling")
        elif scaling.get("factor") and abs(scaling["factor"] / self.scaling["factor"] - 1) > 0.05:
            wrong.append("factor")
        return wrong


def random_scaling(rng, pairs):
    factor, trained = float(rng.choice([2, 4, 8, 32])), int(rng.choice([2048, 4096, 8192]))
    return [
        {"rope_type": "linear", "factor": factor},
        {"rope_type": "yarn", "factor": factor, TRAINED: trained, "truncate": rng.random() < 0.7},
        {
            "rope_type": "llama3",
            "factor": factor,
            TRAINED: trained,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
        },
        {
            "rope_type": "longrope",
            "short_factor": (1 + np.cumsum(rng.exponential(0.1, pairs))).tolist(),
        },
    ][rng.choice(4, p=[0.3, 0.3, 0.3, 0.1])]


def random_port(seed, **fixed):
    rng = np.random.default_rng(seed)
    head_dim = int(rng.choice([32, 64, 80, 96, 128, 128, 256]))
    width = head_dim if rng.random() < 0.6 else 8 * int(rng.integers(2, head_dim // 8 + 1))
    pairing = str(rng.choice(["half", "interleaved", "interleaved_to_half"], p=[0.45, 0.4, 0.15]))
    round_theta = float(rng.choice([1e4, 5e4, 5e5, 1e6, 1e7]))
    settings = {
        "head_dim": head_dim,
        "heads": int(rng.choice([1, 2, 4, 8])),
        "pairing": pairing,
        "rotary_dim": width,
        "rotary_offset": int(rng.choice([0, head_dim - width, rng.integers(head_dim - width + 1)])),
        "blocks": 2 if pairing != "interleaved" and rng.random() < 0.15 else 1,
        "theta": round_theta if rng.random() < 0.5 else float(10 ** rng.uniform(3, 7)),
        "amplitude": 1.0 if rng.random() < 0.7 else float(rng.uniform(1.05, 1.5)),
        "sign": 1 if rng.random() < 0.8 else -1,
        "first_position": 0 if rng.random() < 0.25 else int(rng.integers(8193)),
        "eager": rng.random() < 0.5,
        "activations": str(rng.choice(["normal", "real"])),
        "seed": seed,
    }
    if rng.random() < 0.3:
        settings["scaling"] = random_scaling(rng, width // 2)
    return Port(**settings | fixed)
