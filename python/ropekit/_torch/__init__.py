"""PyTorch support. It is imported only after the program has imported PyTorch.

routes       sends each call straight to the extension, through autograd, or through the ops
internals    every private name of PyTorch that ropekit uses
modules      reads a Norm's torch.nn modules
schemas      the ops' arguments, and their conversion to and from a Call
arguments    checks and converts values for the ops
ops          the registered ops
autograd     records eager calls for autograd
op_autograd  the ops' autograd kernels
derivatives  what autograd then computes, mostly with the kernels
composed     the call and its derivatives in PyTorch operations
operands     q or k alone, and their heads, windows and norms
projection   Rope.project under autocast and in a compiled program
batching     vmap
sharding     DTensor
onnx         torch.onnx.export
"""

from ropekit._torch import batching, op_autograd

op_autograd.register()
batching.register()
