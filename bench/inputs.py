"""A case's random tensors, made on the device and in every form that an implementation wants."""

from functools import cached_property

import torch
from torch import Tensor

from bench.angles import cos_and_sin
from bench.cases import PAGE_SIZE, Case

_DECODE_CONTEXT = 4096

Pair = tuple[Tensor, Tensor]


class Step:
    """What all layers share in one step of a model: positions, tables and cache slots."""

    def __init__(self, case: Case, device: str) -> None:
        self.case = case
        self.device = device
        self.dtype: torch.dtype = getattr(torch, case.dtype)
        self._generator = torch.Generator(device).manual_seed(0)
        self.index = torch.arange(case.tokens, device=device)

    def random(self, *shape: int) -> Tensor:
        dtype = self.dtype if self.dtype.itemsize > 1 else torch.bfloat16
        values = torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)
        return values.to(self.dtype)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        cuts = self._shuffled(self.case.tokens - 1)[: self.case.sequences - 1] + 1
        bounds = [0, *sorted(cuts.tolist()), self.case.tokens]
        return torch.tensor(bounds, dtype=torch.int32, device=self.device)

    @cached_property
    def positions(self) -> Tensor:
        """`[tokens]`, or `[axes, tokens]`."""
        if self.case.grid:
            axes = (torch.arange(size) for size in self.case.grid)
            return torch.cartesian_prod(*axes).T.contiguous().to(self.device)
        if self.case.sections and self.case.op != "shift":
            return torch.stack([self.text_positions // (1 + axis) for axis in range(3)])
        return self.text_positions

    @cached_property
    def text_positions(self) -> Tensor:
        if self.case.is_decode:
            run = self.case.step_tokens or 1
            starts = self._shuffled(_DECODE_CONTEXT - run + 1)[: self.case.tokens // run]
            return (starts[:, None] + torch.arange(run)).flatten().to(self.device)
        bounds = self.cu_seqlens.long()
        return self.index - bounds[torch.searchsorted(bounds, self.index, right=True) - 1]

    @cached_property
    def tables(self) -> Pair:
        """Each token's cos and sin, one per pair, in the data's type."""
        cos, sin = cos_and_sin(self.case, self.positions)
        dtype = torch.float32 if self.case.tables_per_head else self.dtype
        return cos.to(dtype).contiguous(), sin.to(dtype).contiguous()

    @cached_property
    def channel_tables(self) -> Pair:
        """Each token's cos and sin, one per channel."""
        cos, sin = self.tables
        if self.case.pairing == "half":
            return cos.tile(2), sin.tile(2)
        return cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)

    @cached_property
    def cos_sin_cache(self) -> Tensor:
        """A serving engine's float32 table. It turns backwards when the case is an adjoint."""
        rows = _DECODE_CONTEXT if self.case.is_decode else self.case.tokens
        positions = self.positions if self.case.grid else torch.arange(rows, device=self.device)
        cos, sin = cos_and_sin(self.case, positions)
        return torch.cat([cos, -sin if self.case.adjoint else sin], dim=1).float()

    @cached_property
    def narrow_cos_sin_cache(self) -> Tensor:
        return self.cos_sin_cache.to(self.dtype)

    @property
    def rows(self) -> Tensor:
        """Each token's row of `cos_sin_cache`."""
        return self.index if self.case.grid else self.positions

    @cached_property
    def pages(self) -> Tensor:
        """The cache's pages in order of use: one for each decoded token, or a prompt's run."""
        count = self.case.tokens if self.case.is_decode else -(-self.case.tokens // PAGE_SIZE)
        return self._shuffled(count).to(self.device)

    @cached_property
    def slots(self) -> Tensor:
        pages = self.pages if self.case.is_decode else self.pages[self.index // PAGE_SIZE]
        return pages * PAGE_SIZE + self.text_positions % PAGE_SIZE


class Layer:
    """One layer's own tensors. q, k and v are `[tokens, heads, head_size]` views."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.case = case = step.case
        if case.memory == "qkv":
            heads = [case.q_heads, case.k_heads, case.k_heads]
            qkv = step.random(case.tokens, sum(heads), case.head_dim)
            self.qkv = qkv.flatten(1)
            self.q, self.k, self.v = qkv.split_with_sizes(heads, dim=1)
        else:
            self.q = self._heads(case.q_heads, case.head_dim)
            self.k = self._heads(case.k_heads, case.k_head_dim or case.head_dim)
        heads = [case.k_heads] if case.norm == "latent" else [case.q_heads, case.k_heads]
        has_weights = case.norm not in (None, "unweighted")
        self.weights = [1 + self._parameter(count) for count in heads if has_weights]
        self.biases = [self._parameter(count) for count in heads if case.layer_norm]
        self.written_dtype = torch.float8_e4m3fn if case.fp8 else step.dtype
        self.caches = [self._cache() for _ in range(case.store * (1 + (case.memory == "qkv")))]
        if case.fp8:
            self.q_scale, self.k_scale = self._scales(case.q_heads), self._scales(case.k_heads)
        if case.output == "given":
            self.out = tuple(
                torch.zeros_like(x, dtype=self.written_dtype) for x in (self.q, self.k)
            )
        if case.op == "train":
            self.output_grads = step.random(*self.q.shape), step.random(*self.k.shape)
            self.leaves = [x.requires_grad_() for x in (self.q, self.k, *self.weights)]

    def _heads(self, heads: int, size: int) -> Tensor:
        if self.case.memory == "bhsd":
            return self.step.random(heads, self.case.tokens, size).transpose(0, 1)
        return self.step.random(self.case.tokens, heads, size)

    def _parameter(self, heads: int) -> Tensor:
        size, norm = self.case.head_dim, self.case.norm
        if norm == "latent":
            size = self.k.shape[-1] - self.case.width
        shape = (
            (heads, size) if norm == "per-head" else (size * heads if norm == "across" else size,)
        )
        values = self.step.random(*shape) / 4
        return values.float() if self.case.float32_weights else values

    def _scales(self, heads: int) -> Tensor:
        return torch.linspace(0.02, 0.03, heads, device=self.step.device)

    def _cache(self) -> Tensor:
        shape = len(self.step.pages), PAGE_SIZE, *self.k.shape[1:]
        return self.k.new_zeros(shape, dtype=self.written_dtype)

    def windows(self) -> Pair:
        """Views of the channels of q and k that rotate."""
        offset, width = self.case.rotary_offset, self.case.width
        return self.q.narrow(-1, offset, width), self.k.narrow(-1, offset, width)
