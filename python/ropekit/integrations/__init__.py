"""Puts ropekit's kernels into models of other libraries: `transformers` and `diffusers`."""
