"""A call of each function in ropekit.compat, beside what it means in float64."""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from vendor_reference import assert_rounded, random, rotate, rotate_halves

from ropekit import compat
from ropekit.compat import aiter, ascend, cambricon, flash_attn, flashinfer, onnx, vllm

SEQ, BATCH, HEAD, ROWS = 6, 3, 48, 11
FUNCTIONS = [
    f"{module}.{name}" for module in compat.__all__ for name in getattr(compat, module).__all__
]


@dataclass
class AiterCase:
    """Random arguments for one family of functions, and what they mean."""

    stem: str
    device: str
    flags: tuple = (0, False, False)
    width: int = HEAD
    dtype: torch.dtype = torch.float32
    table_dtype: torch.dtype = torch.float32

    def __post_init__(self):
        tokens = {"rope_thd": (SEQ * BATCH,), "rope_2d": (BATCH, SEQ)}.get(self.stem, (SEQ, BATCH))
        heads = [2, 5][:: -1 if self.flags[0] else 1] if "2c" in self.stem else [3]
        self.inputs = [
            random(*tokens, h, HEAD, dtype=self.dtype, device=self.device) for h in heads
        ]
        if self.stem == "rope_2d":
            self.width = HEAD // 2
            width_table = (1, 4, 1) if self.flags[2] else (1, 1, 4)
            self.tables = [self.table(*shape) for shape in [(1, 3, 1)] * 2 + [width_table] * 2]
            self.arguments = [*self.tables, 2, 3]
            return
        self.tables = [self.table(ROWS, 1, 1) for _ in range(2 if "cached" in self.stem else 1)]
        self.arguments = list(self.tables)
        self.rows = torch.arange(SEQ)[:, None]
        if self.stem == "rope_thd":
            self.rows = torch.cat([torch.arange(7), torch.arange(11)])
            self.arguments.insert(0, torch.tensor([0, 7, 7, 18], device=self.device).int())
        elif "positions" in self.stem:
            self.rows = torch.randint(ROWS, tokens)
            offsets = torch.randint(-20, 20, tokens)
            indices = [self.rows - offsets, offsets] if "offsets" in self.stem else [self.rows]
            self.arguments += [tensor.to(self.device) for tensor in indices]

    def table(self, *shape):
        columns = self.width // 2 if self.flags[1] else self.width
        return random(*shape, columns, dtype=self.table_dtype, device=self.device)

    def per_channel(self, table, rows):
        style, reuse, _ = self.flags
        values = table.cpu().double().flatten(0, 2)[rows].unsqueeze(-2)
        if not reuse:
            return values
        return values.repeat_interleave(2, -1) if style else torch.cat([values, values], -1)

    def forward(self, x):
        style, _, nope_first = self.flags
        if self.stem == "rope_2d":
            pixels = torch.arange(SEQ)
            height = [self.per_channel(table, pixels // 3) for table in self.tables[:2]]
            width = [self.per_channel(table, pixels % 3) for table in self.tables[2:]]
            return rotate_halves(x, height, width, style)
        tables = [self.per_channel(table, self.rows) for table in self.tables]
        cos, sin = tables if len(tables) == 2 else (tables[0].cos(), tables[0].sin())
        return rotate(x, cos, sin, style, start=HEAD - self.width if nope_first else 0)

    def adjoint(self, gradient):
        gradient = gradient.cpu().double()
        return torch.func.vjp(self.forward, torch.zeros_like(gradient))[1](gradient)[0]

    def call(self, suffix, *data, **keywords):
        function = getattr(aiter, self.stem + suffix)
        return function(*data, *self.arguments, *self.flags, **keywords)

    def check(self, results, reference):
        results = [results] if isinstance(results, torch.Tensor) else results
        for result, x in zip(results, self.inputs, strict=True):
            assert result.dtype == self.dtype
            assert_rounded(result, reference(x))


@dataclass
class Call:
    """Both functions take `floats`, change none of them, and return a list of tensors."""

    run: Callable
    reference: Callable
    floats: list


def aiter_call(name, device):
    classes = {"RoPE": "", "RoPECached": "_cached", "RoPETHD": "_thd", "RoPE2D": "_2d"}
    spelled = f"rope{classes[name]}_fwd" if name in classes else name
    stem, direction, form = re.fullmatch(r"(\w+)_(fwd|bwd)_?(\w*)", spelled).groups()
    case = AiterCase(stem, device, (len(name) % 2, len(name) % 3 > 0, True), width=20)
    function = getattr(aiter, name)
    count, first_table = len(case.inputs), 1 if stem == "rope_thd" else 0
    before, after = case.arguments[:first_table], case.arguments[first_table + len(case.tables) :]
    flags, is_class = case.flags, name in classes

    def run(*floats):
        data, rest = floats[:count], (*before, *floats[count:], *after, *flags)
        if form == "":
            results = function.apply(*data, *rest) if is_class else function(*data, *rest)
            return [results] if count == 1 else list(results)
        outputs = [x.clone() for x in data]  # with a history, which the write must replace
        function(*outputs, *(data if form == "impl" else ()), *rest)
        return outputs

    def reference(*floats):
        learned = copy.copy(case)
        learned.tables = floats[count:]
        return [
            (learned.forward if direction == "fwd" else learned.adjoint)(x) for x in floats[:count]
        ]

    return Call(run, reference, [*case.inputs, *case.tables])


def cambricon_rotary(device):
    """Packed into an output, whose last token lies past the total; and padded, in place."""
    ends, starts = (torch.tensor(v, device=device).int() for v in ([0, 2, 5], [4, 1]))
    rows = [4, 5, 1, 2, 3]

    def run(x, out, sin, cos):
        out, padded = out.clone(), x.unflatten(0, (2, 3)).clone()
        cambricon.apply_rotary(x, sin, cos, starts, ends, True, False, False, 3, out)
        cambricon.apply_rotary(padded, sin, cos, None, None, False, False, False, 3)
        return [out, padded]

    def reference(x, out, sin, cos):
        tokens = rotate(x[:5], cos[rows, None], sin[rows, None], True)
        padded = rotate(x.unflatten(0, (2, 3)), cos[:3, None], sin[:3, None], False)
        return [torch.cat([tokens, out[5:]]), padded]

    return Call(run, reference, randoms(device, (6, 2, 12), (6, 2, 12), (ROWS, 8), (ROWS, 8)))


def cambricon_glm6b(device):
    rows = torch.randint(ROWS, (2, 2, 3))
    ids = rows.to(device)

    def run(x, sin, cos):
        return [cambricon.apply_glm6b_rotary(x.clone(), sin, cos, ids, False)]

    def reference(x, sin, cos):
        return [
            rotate_halves(x, *[(cos[at][:, :, None], sin[at][:, :, None]) for at in rows], False)
        ]

    return Call(run, reference, randoms(device, (2, 3, 2, 12), (ROWS, 6), (ROWS, 6)))


def ascend_rotary(device):
    return Call(
        lambda q, k, cos, sin: list(ascend.apply_rotary_pos_emb(q.clone(), k.clone(), cos, sin, 2)),
        lambda q, k, cos, sin: [rotate(x, cos, sin, False) for x in (q, k)],
        randoms(device, (3, 2, 4, 12), (3, 2, 2, 12), (3, 2, 1, 8), (3, 2, 1, 8)),
    )


def ascend_muls(device):
    def run(x, scalar):
        y = x.clone()
        return [ascend.muls(x, 1.5), ascend.muls(x, scalar), ascend.muls(y, scalar, out=y)]

    return Call(run, lambda x, s: [x * 1.5, x * s, x * s], randoms(device, (3, 5), ()))


def by_pairs(x, cos, sin):
    """Half pairing, by one value per token and pair."""
    return rotate(x, *(torch.cat([t, t], -1).unsqueeze(-2) for t in (cos, sin)), False)


def serving_call(function, device):
    rows = torch.randint(ROWS, (5,))
    positions = rows.to(device)

    def run(q, k, cache):
        q, k = q.clone(), k.clone()
        return list(function(positions, q, k, 12, cache, True) or (q, k))

    def reference(q, k, cache):
        tables = cache[rows].chunk(2, -1)
        return [by_pairs(x.unflatten(1, (-1, 12)), *tables).flatten(1) for x in (q, k)]

    return Call(run, reference, randoms(device, (5, 36), (5, 24), (ROWS, 8)))


def flash_attn_call(function, inplace, device):
    return Call(
        lambda x, cos, sin: [function(x.clone(), cos, sin, False, inplace, 2)],
        lambda x, cos, sin: [by_pairs(x, cos[2:5], sin[2:5])],
        randoms(device, (2, 3, 2, 12), (ROWS, 4), (ROWS, 4)),
    )


def onnx_call(device):
    return Call(
        lambda x, cos, sin: [onnx.rotary_embedding(x, cos, sin, num_heads=2)],
        lambda x, cos, sin: [by_pairs(x.unflatten(2, (2, 12)), cos, sin).flatten(2)],
        randoms(device, (2, 3, 24), (2, 3, 6), (2, 3, 6)),
    )


def randoms(device, *shapes):
    return [random(*shape, device=device) for shape in shapes]


CALLS = {
    "cambricon.apply_rotary": cambricon_rotary,
    "cambricon.apply_glm6b_rotary": cambricon_glm6b,
    "ascend.apply_rotary_pos_emb": ascend_rotary,
    "ascend.muls": ascend_muls,
    "onnx.rotary_embedding": onnx_call,
    "vllm.rotary_embedding": functools.partial(serving_call, vllm.rotary_embedding),
    **{f"aiter.{name}": functools.partial(aiter_call, name) for name in aiter.__all__},
    **{
        f"flashinfer.{name}": functools.partial(serving_call, getattr(flashinfer, name))
        for name in flashinfer.__all__
    },
    **{
        f"flash_attn.{name}": functools.partial(flash_attn_call, getattr(flash_attn, name), inplace)
        for name, inplace in zip(flash_attn.__all__, [False, True], strict=True)
    },
}
