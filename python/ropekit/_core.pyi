from collections.abc import Callable
from typing import Any

from ropekit._direct import Placement, Tables
from ropekit._stages import Norm, Store

version: str

def info() -> dict[str, Any]: ...
def set_num_threads(n: int, /) -> None: ...
def check(cuda_index: int, /) -> None: ...
def synchronize(cuda_index: int, /) -> None: ...
def rotate(
    source: Rope | Tables,
    q: Any,
    k: Any,
    q_out: Any,  # None: in place
    k_out: Any,
    placement: Placement,
    adjoint: bool,
    norm: Norm | None,
    store: Store | None,
    /,
) -> None: ...
def norm_backward_workspace(q: Any, k: Any, placement: Placement, /) -> int: ...
def norm_backward(
    source: Rope | Tables,
    q: Any,
    k: Any,
    placement: Placement,
    norm: Norm,
    # q_out_grad, k_out_grad, q_grad, k_grad, q_weight_grad, k_weight_grad
    gradients: tuple[Any, Any, Any, Any, Any, Any],
    workspace: Any,
    /,
) -> None: ...
def shift(rope: Rope, k_cache: Any, slots: Any, delta: Any, seq_len: int | None, /) -> None: ...
def tables(rope: Rope, positions: Any, cos: Any, sin: Any, seq_len: int | None, /) -> None: ...

# The vendors' operators. AITER's are named without "_impl", and take positional arguments.
aiter: dict[str, Callable[..., None]]

def cambricon_rotary(
    output: Any,
    input: Any,
    sin_cache: Any,
    cos_cache: Any,
    position_ids: Any,
    cu_seqlens: Any,
    interleaved: bool,
    discrete: bool,
    dynamic_ntk: bool,
    max_seqlen: int,
    /,
) -> None: ...
def cambricon_glm6b_rotary(
    output: Any, input: Any, sin_cache: Any, cos_cache: Any, position_ids: Any, interleaved: bool, /
) -> None: ...
def ascend_rotary_pos_emb(
    q: Any, k: Any, cos: Any, sin: Any, layout: int, rotary_mode: str, /
) -> None: ...
def ascend_muls(x: Any, scalar: float, out: Any, /) -> None: ...

# For the benchmark: bfloat16 [B, S, heads, Dh] in place, [S, Dh] tables, and a flat scratch.
def ascend_rope_fused(q: Any, k: Any, cos: Any, sin: Any, /) -> None: ...
def ascend_rope_manual(q: Any, k: Any, cos: Any, sin: Any, scratch: Any, /) -> None: ...

class Rope:
    @staticmethod
    def from_spec(spec: str) -> Rope: ...
    @staticmethod
    def from_config(
        source: bytes, is_path: bool, overrides: str, layer_type: str | None, /
    ) -> Rope: ...
    @staticmethod
    def describe_config(source: bytes, is_path: bool, overrides: str, /) -> str: ...
    def spec(self) -> str: ...
    def axes(self) -> list[int]: ...
    def attention_factor(self) -> float: ...
    def softmax_factor(self) -> float: ...
    def frequencies(self, seq_len: int) -> list[float]: ...
