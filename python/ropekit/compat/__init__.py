"""Other libraries' RoPE functions, on ropekit's CPU and NVIDIA kernels.

`aiter`, `ascend` and `cambricon` are chip vendors' operators. ropekit does not run on their chips.
"""

from ropekit.compat import aiter, ascend, cambricon, flash_attn, flashinfer, onnx, vllm

__all__ = ["aiter", "ascend", "cambricon", "flash_attn", "flashinfer", "onnx", "vllm"]
