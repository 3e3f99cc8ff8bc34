"""ropekit's use of PyTorch's private names: they lie in one file, and each may vanish."""

import re

from kits import run_python
from programs import ROOT


def test_private_names_lie_in_one_file():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_\w")
    package = ROOT / "python/ropekit"
    sources = [*package.glob("*.py"), *package.glob("_torch/*.py"), *package.glob("compat/**/*.py")]
    found = {
        path.name
        for path in sources
        # DTensor was not public before PyTorch 2.5.
        if private.search(path.read_text().replace("torch.distributed._tensor", ""))
    }
    assert found == {"internals.py"}


def test_calls_are_right_without_any_one_of_the_names_for_speed():
    """Each name is hidden while ropekit is imported, in a forked child. PyTorch itself needs it."""
    failed = run_python("""
        import os, sys, traceback
        import numpy as np, torch
        import torch._dynamo

        def check(owner, name):
            value = getattr(owner, name)
            delattr(owner, name)
            import ropekit
            from torch_cases import CASES, assert_same, results_and_gradients
            assert ropekit.Rope(2)(np.ones((1, 1, 2)), layout="thd").tolist() == [[[1, 1]]]
            setattr(owner, name, value)

            for inplace in (False, True):
                case = CASES["rope, norm"]
                inputs, function = case.inputs("cpu"), case.function("cpu", inplace=inplace)
                found = results_and_gradients(function, inputs)
                assert_same(found, results_and_gradients(case.reference, inputs))
            x = torch.ones(3, 1, 8)
            ropekit.Rope(8)(x, layout="thd", inplace=True)
            assert x._version > 0
            rotate = lambda x: ropekit.Rope(8)(x, layout="thd")
            assert_same(torch.func.vmap(rotate)(x[None])[0], rotate(x))

        for owner, name in [
            (torch._C, "_are_functorch_transforms_active"),
            (torch._C, "_len_torch_dispatch_stack"),
            (torch._C, "_is_tracing"),
            (torch._C, "_increment_version"),
            (torch._C._autograd, "_get_creation_meta"),
            (torch._C._dynamo.guards, "_empty_strided_cpu"),
            (torch._C._functorch, "is_legacy_batchedtensor"),
            (torch.autograd.forward_ad, "_current_level"),
            (torch.autograd.function, "_SingleLevelFunction"),
        ]:
            if (child := os.fork()) == 0:
                try:
                    check(owner, name)
                except BaseException:
                    print(name, traceback.format_exc(), flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, name
    """, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")  # fmt: skip
    assert failed == ""


def test_a_pytorch_that_ropekit_cannot_use_leaves_other_arrays_alone():
    printed = run_python("""
        import numpy as np, torch
        del torch.library.register_fake
        import ropekit
        print(ropekit.Rope(2)(np.ones((1, 1, 2)), layout="thd").tolist())
        try:
            ropekit.Rope(2)(torch.ones(1, 1, 2, requires_grad=True), layout="thd")
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("[[[1.0, 1.0]]]\n") and "register_fake" in printed
