"""scikit-build-core's backend, which also asks pip for CUTLASS where the build will use it."""

# mypy: ignore-errors

import os
import re
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _cutlass(settings: dict[str, Any] | None) -> list[str]:
    options = f"{os.environ.get('CMAKE_ARGS')} {settings}"
    declined = re.search(r"(?i)ROPEKIT_(CUDA|CUTLASS)\W+(OFF|0|FALSE)|ROPEKIT_CUTLASS_DIR", options)
    has_nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) is not None
    return ["nvidia-cutlass==4.2.*"] if has_nvcc and not declined else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _cutlass(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _cutlass(config_settings)
