"""The test vectors of ONNX's RotaryEmbedding operator, from the installed onnx package."""

import numpy as np
import pytest

import ropekit

onnx = pytest.importorskip("onnx")
# Importing one operator's module collects its cases alone. collect_testcases would build them all.
pytest.importorskip("onnx.backend.test.case.node.rotaryembedding")
CASES = [
    case
    for case in onnx.backend.test.case.node._NodeTestCases
    if [node.op_type for node in case.model.graph.node] == ["RotaryEmbedding"]
]


def test_the_package_has_the_vectors():
    assert len(CASES) >= 8


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_result_is_onnxs(kit, case):
    settings = {attribute.name: attribute.i for attribute in case.model.graph.node[0].attribute}
    (x, cos, sin, *positions), (wanted,) = case.data_sets[0]
    heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], settings["num_heads"], -1)
    found = ropekit.apply(
        kit.put(heads),
        cos=kit.put(cos),
        sin=kit.put(sin),
        positions=kit.put(positions[0]) if positions else None,
        layout="bhsd" if x.ndim == 4 else "bshd",
        pairing="interleaved" if settings.get("interleaved") else "half",
        rotary_dim=settings.get("rotary_embedding_dim") or heads.shape[-1],
    )
    np.testing.assert_array_equal(kit.get(found).reshape(x.shape), wanted)
