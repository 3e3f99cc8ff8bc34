"""Small calls that cover the options, and their meaning in plain differentiable PyTorch."""

import itertools
from dataclasses import dataclass, field

import torch

import ropekit

# From [batch, sequence, heads, channels], and back.
ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3), "bsd": (0, 1, 2, 3)}
# The same from [tokens, heads, channels].
PACKED_ORDERS = {"thd": (0, 1, 2), "htd": (1, 0, 2)}


def randn(*shape, device="cpu", dtype=torch.float64, grad=False):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_(grad)


def rotate_half(x, positions, theta=10000.0):
    """What Rope(head size) does to "thd" or "bshd" input."""
    size = x.shape[-1]
    rates = theta ** -(torch.arange(0, size, 2, dtype=torch.float64, device=x.device) / size)
    angles = (positions[..., None] * rates).unsqueeze(-2)
    first, second = x.double().chunk(2, -1)
    halves = (
        first * angles.cos() - second * angles.sin(),
        second * angles.cos() + first * angles.sin(),
    )
    return torch.cat(halves, -1).to(x.dtype)


def channels(pairing, width, blocks):
    """For each pair: the two channels that are read, and the two that are written."""
    size = width // blocks
    for start in range(0, width, size):
        for j in range(size // 2):
            adjacent, apart = (start + 2 * j, start + 2 * j + 1), (start + j, start + j + size // 2)
            yield (
                apart if pairing == "half" else adjacent,
                adjacent if pairing == "interleaved" else apart,
            )


@dataclass
class Case:
    """Two sequences of three tokens; or, as "thd" or "htd", seven tokens."""

    source: str = "cos_sin"  # or "angles", "rope" or "none"
    layout: str = "bshd"
    table: tuple = (6, 8)
    sizes: tuple = (8, 8)  # of the heads of q and k
    # "head", "across", "unrotated", or "per head" for a weight of [heads, head_size]
    norm: str | None = None
    window: dict = field(default_factory=dict)
    place: dict = field(default_factory=dict)
    adjoint: bool = False
    heads: tuple = (2, 3)
    form: dict = field(default_factory=dict)  # more of Norm's arguments, but no arrays
    bias: bool = False

    @property
    def width(self):
        return self.window.get("rotary_dim", self.sizes[0])

    def inputs(self, device):
        """Every tensor that can have a gradient, by name."""
        torch.manual_seed(0)
        shapes = {}
        for name, heads, size in zip("qk", self.heads, self.sizes, strict=True):
            full = (7, heads, size) if self.layout in PACKED_ORDERS else (2, 3, heads, size)
            shapes[name] = [full[dim] for dim in (ORDERS | PACKED_ORDERS)[self.layout]]
            if self.layout == "bsd":  # in which tables know only one head
                shapes[name] = (2, 3, heads * size if self.source == "rope" else size)
            weights = {"head": (size,), "across": (heads * size,), "per head": (heads, size)}
            weights["unrotated"] = (size - self.width,)
            if self.norm and f"{name}_weight" not in self.form:
                shapes[f"{name}_weight"] = weights[self.norm]
            if self.bias and self.form.get(f"{name}_weight", 1) is not None:
                shapes[f"{name}_bias"] = weights[self.norm]
        names = {"cos_sin": ("cos", "sin"), "angles": ("angles",)}.get(self.source, ())
        shapes.update(dict.fromkeys(names, self.table))
        return {name: randn(*shape, device=device, grad=True) for name, shape in shapes.items()}

    def function(self, device, **keywords):
        """The call, as a function of those tensors."""
        place = {
            name: value if isinstance(value, int) else torch.tensor(value, device=device)
            for name, value in self.place.items()
        }
        keywords = {"layout": self.layout, "adjoint": self.adjoint, **place, **keywords}
        rope, window = ropekit.Rope(self.sizes[0], **self.window), self.window
        over = {"per head": "head", "unrotated": "unrotated"}.get(self.norm)

        def call(q, k, **tables):
            parameters = {name: tables.pop(name) for name in list(tables) if "_" in name}
            norm = None
            if self.norm:
                options = {"eps": 0.01, "weight_offset": 1.0, "over": over, **self.form}
                norm = ropekit.Norm(**parameters, **options)
            if keywords.get("inplace"):
                q, k = q * 1, k * 1
            if self.source != "rope":
                return ropekit.apply(q, k, norm=norm, **tables, **window, **keywords)
            return rope(q, k, norm=norm, **keywords)

        return call

    def reference(self, q, k, **tensors):
        given = {**self.form, **tensors}
        tables = {name: tensors[name] for name in ("cos", "sin", "angles") if name in tensors}
        return tuple(
            self._tokens(x, given.get(f"{name}_weight"), given.get(f"{name}_bias"), tables)
            for name, x in (("q", q), ("k", k))
        )

    def _places(self):
        """(sequence, position) of each token, batch first; None for padding."""
        if self.layout in PACKED_ORDERS:
            bounds = self.place.get("cu_seqlens", [0, 7])
            lengths = [end - start for start, end in itertools.pairwise(bounds)]
        else:
            lengths = [3, 3]
        found = [(b, s) for b, length in enumerate(lengths) for s in range(length)]

        def per_token(values):
            values = torch.tensor(values)
            if self.layout == "sbhd" and values.dim() == 2:
                values = values.T
            return (
                values.expand((7,) if self.layout in PACKED_ORDERS else (2, 3)).flatten().tolist()
            )

        offsets = self.place.get("offsets", 0)
        if "positions" in self.place:
            sums = zip(per_token(self.place["positions"]), per_token(offsets), strict=True)
            found = [(b, sum(pair)) for (b, _), pair in zip(found, sums, strict=False)]
        else:
            found = [
                (b, s + (offsets if isinstance(offsets, int) else offsets[b])) for b, s in found
            ]
        return found + [None] * (7 - len(found) if self.layout in PACKED_ORDERS else 0)

    def _tokens(self, x, weight, bias, tables):
        order = (ORDERS | PACKED_ORDERS)[self.layout]
        ordered = x.reshape(2, 3, -1, self.sizes[0]) if self.layout == "bsd" else x.permute(order)
        tokens = [
            token if place is None else self._token(token, weight, bias, tables, *place)
            for token, place in zip(ordered.flatten(0, -3), self._places(), strict=True)
        ]
        return torch.stack(tokens).reshape(ordered.shape).permute(order).reshape(x.shape)

    def _token(self, x, weight, bias, tables, sequence, position):
        if weight is not None and not self.form.get("after"):
            x = self._normalised(x, weight, bias)
        if self.width and any(table.dim() == 4 for table in tables.values()):
            heads = [{name: t[:, :, h] for name, t in tables.items()} for h in range(len(x))]
            pairs = zip(x, heads, strict=True)
            x = torch.stack([self._rotated(*pair, sequence, position) for pair in pairs])
        elif self.width:
            x = self._rotated(x, tables, sequence, position)
        if weight is not None and self.form.get("after"):
            x = self._normalised(x, weight, bias)
        return x

    def _normalised(self, x, weight, bias):
        size = x.shape[-1]
        start = self.window.get("rotary_offset", 0) % size
        window = range(start, start + self.width) if self.norm == "unrotated" else ()
        chosen = [channel for channel in range(size) if channel not in window]
        rows = x[:, chosen].reshape(1 if self.norm == "across" else len(x), -1)
        if self.form.get("kind") == "layer":
            rows = rows - rows.mean(-1, keepdim=True)
        rows = rows / (rows.square().mean(-1, keepdim=True) + 0.01).sqrt() * (weight + 1)
        rows = rows if bias is None else rows + bias
        return x.index_copy(1, torch.tensor(chosen, device=x.device), rows.reshape(len(x), -1))

    def _rotated(self, x, tables, sequence, position):
        width = self.width

        def row(table):
            return (table if table.dim() == 2 else table[sequence % len(table)])[position]

        if "cos" in tables:
            cos, sin = row(tables["cos"]), row(tables["sin"])
        else:
            rates = 10000.0 ** -(torch.arange(0, width, 2, dtype=x.dtype, device=x.device) / width)
            angles = row(tables["angles"]) if tables else position * rates
            cos, sin = angles.cos(), angles.sin()

        size = x.shape[-1]
        start = self.window.get("rotary_offset", 0) % size
        pairs = channels(self.window.get("pairing", "half"), width, self.window.get("blocks", 1))
        of_cos = torch.zeros(len(cos), size, size, dtype=x.dtype)
        of_sin = torch.zeros_like(of_cos)
        for j, (read, written) in enumerate(pairs):
            u, v = written if len(cos) == width else (j, j)
            p, q, p_out, q_out = (start + channel for channel in (*read, *written))
            of_cos[u, p_out, p] = of_cos[v, q_out, q] = of_sin[v, q_out, p] = 1
            of_sin[u, p_out, q] = -1
        kept = torch.diag(torch.tensor([float(not 0 <= c - start < width) for c in range(size)]))
        turned = cos[:, None, None] * of_cos.to(x) + sin[:, None, None] * of_sin.to(x)
        matrix = kept.to(x) + turned.sum(0)
        return x @ (matrix if self.adjoint else matrix.T)


LAYER = {"kind": "layer"}
PACKED = {"cu_seqlens": [0, 2, 2, 5]}
CASES = {
    "per channel": Case(),
    "table per sequence": Case(layout="bhsd", table=(2, 5, 8), place={"offsets": [2, 0]}),
    "per pair, repeated rows": Case(
        layout="sbhd",
        table=(1, 6, 2),
        window={"rotary_dim": 4, "rotary_offset": 2, "pairing": "interleaved"},
        place={"positions": [[1, 1], [4, 0], [1, 3]], "offsets": [[0, 1]]},
    ),
    "adjoint in blocks": Case(
        layout="sbhd", window={"blocks": 2}, place={"positions": [5, 2, 3]}, adjoint=True
    ),
    "interleaved per channel": Case(window={"pairing": "interleaved"}, place={"offsets": 3}),
    "to half": Case(window={"pairing": "interleaved_to_half"}, place={"positions": [[4, 2, 1]]}),
    "to half, adjoint": Case("angles", window={"pairing": "interleaved_to_half"}, adjoint=True),
    "packed with padding": Case(
        layout="thd", table=(3, 6, 8), place={**PACKED, "offsets": [1, 0, 3]}
    ),
    "packed with positions": Case(
        "angles",
        "thd",
        (3, 6, 4),
        window={"rotary_dim": 8},
        place={**PACKED, "positions": [5, 1, 1, 0, 2, 99, -4]},
    ),
    "heads of two sizes": Case(
        layout="thd", table=(7, 8), sizes=(8, 12), window={"rotary_offset": -8}
    ),
    "rope": Case("rope", "bhsd", place={"positions": [[3, -1, 700], [2, 9, 5]]}),
    "rope, norm": Case("rope", norm="head", window={"rotary_dim": 4}, place={"offsets": 5}),
    "norm across heads": Case(layout="bhsd", norm="across"),
    "norm with padding": Case("angles", "thd", norm="across", place={**PACKED, "offsets": 2}),
    "joined heads": Case("rope", "bsd", norm="head", place={"offsets": [4, 1]}),
    "joined heads, norm across": Case("rope", "bsd", norm="across"),
    "one joined head": Case(layout="bsd", table=(2, 5, 8), norm="head", place={"offsets": 2}),
    "heads first": Case("rope", "htd", place={"offsets": 3}),
    "heads first, weight per head": Case(layout="htd", norm="per head", place=PACKED),
    "layer norm with a bias": Case(layout="bhsd", norm="per head", form=LAYER, bias=True),
    "norm after, with padding": Case(
        "angles", "thd", norm="across", form={**LAYER, "after": True}, bias=True, place=PACKED
    ),
    "no weights": Case("rope", norm="head", form={"q_weight": 1, "k_weight": 1, "after": True}),
    "latent": Case(
        "rope",
        "thd",
        sizes=(8, 12),
        norm="unrotated",
        form={"q_weight": None},
        window={"rotary_dim": 4, "rotary_offset": -4, "pairing": "interleaved"},
    ),
    "around the window": Case(
        table=(6, 1),
        norm="unrotated",
        form={**LAYER, "q_weight": 1},
        bias=True,
        window={"rotary_dim": 2, "rotary_offset": 2},
    ),
    "no rotation": Case("none", norm="head", window={"rotary_dim": 0}),
    "rope without rotation": Case("rope", "bsd", norm="across", window={"rotary_dim": 0}),
    "table per head": Case(layout="bhsd", table=(2, 5, 2, 8), heads=(2, 2), place={"offsets": 2}),
    "packed, angles per head": Case(
        "angles", "htd", (1, 6, 2, 4), heads=(2, 2), window={"rotary_dim": 8}, place=PACKED
    ),
}
# Each has a form of the norm or the tables that has derivatives of its own.
STAGE_CASES = ["norm after, with padding", "latent", "around the window", "table per head"]
IN_PLACE_CASES = [name for name in CASES if not name.startswith("to half")]


def results_and_gradients(function, inputs, sides=(0, 1)):
    """Gradients are for a fixed random weighting of the chosen results, and zero where unused."""
    results = function(**inputs)
    torch.manual_seed(1)
    loss = sum(
        (results[side] * torch.randn(results[side].shape).to(results[side])).sum() for side in sides
    )
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    grads = torch.autograd.grad(
        loss, list(leaves.values()), allow_unused=True, materialize_grads=True
    )
    return {"results": tuple(results), **dict(zip(leaves, grads, strict=True))}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


class NormedAttention(torch.nn.Module):
    """Makes its Norm once, from modules."""

    def __init__(self, shape=8, eps=0.01, module=torch.nn.RMSNorm, **options):
        super().__init__()
        self.projection = torch.nn.Linear(16, 32)
        self.q_norm, self.k_norm = (module(shape, eps, **options) for _ in "qk")
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)
        self.rope, self.norm = ropekit.Rope(8), ropekit.Norm(self.q_norm, self.k_norm)
        self.double()

    def forward(self, x):
        q, k = self.projection(x).view(-1, 2, 2, 8).unbind(1)
        return self.rope(q, k, layout="thd", norm=self.norm)

    def reference(self, x):
        q, k = self.projection(x).view(-1, 2, 2, 8).unbind(1)
        return tuple(
            rotate_half(
                norm(y.reshape(-1, *norm.normalized_shape)).view_as(y),
                torch.arange(len(x), device=x.device),
            )
            for norm, y in ((self.q_norm, q), (self.k_norm, k))
        )
