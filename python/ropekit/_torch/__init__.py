"""PyTorch support. It is imported only after the program has imported PyTorch.

routes       chooses the direct route, autograd or the ops for each call
state        the questions to PyTorch that this choice rests on
rotation     a call as one flat record, which is also the ops' argument list
ops          the registered ops
autograd     records calls for autograd
derivatives  what autograd then computes, mostly with the kernels
composed     the part of that which is composed of PyTorch operations
batching     vmap
sharding     DTensor
"""

import torch

from ropekit import _arrays
from ropekit._torch import autograd, batching

_arrays.adopt_torch(torch)
autograd.register()
batching.register()
