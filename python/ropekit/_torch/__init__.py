"""PyTorch support. It is imported only after the program has imported PyTorch.

routes     chooses the direct route, autograd or the ops for each call
rotation   a call as one flat record, which is also the ops' argument list
ops        the registered ops
autograd   records calls for autograd
derivatives  what it computes
composed   derivatives that are composed of PyTorch operations
batching   vmap
sharding   DTensor
"""
