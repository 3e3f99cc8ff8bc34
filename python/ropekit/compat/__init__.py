"""The RoPE operators of AMD AITER, Cambricon and Ascend, on ropekit's CPU and NVIDIA kernels.

ropekit does not run on those vendors' chips.
"""

from ropekit.compat import aiter, ascend, cambricon

__all__ = ["aiter", "ascend", "cambricon"]
