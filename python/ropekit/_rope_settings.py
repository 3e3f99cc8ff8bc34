"""Making and describing a Rope. Arguments go to C++ as JSON, and are checked there."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ropekit import _core

if TYPE_CHECKING:
    from typing_extensions import Self

_SPEC_FORMAT = 1
_DEFAULT_THETA = 10000.0


def _plain(value: Any) -> Any:
    """What JSON should hold for an array, a NumPy scalar or an unusual container."""
    if getattr(value, "requires_grad", False):
        raise ValueError("a Rope can't learn its frequencies, but it requires a gradient")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"expected numbers, strings, lists or dicts, but got {type(value).__name__}")


def _keywords_json(**keywords: Any) -> str:
    members = []
    for name, value in keywords.items():
        try:
            members.append(f"{json.dumps(name)}: {json.dumps(value, default=_plain)}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    return "{" + ", ".join(members) + "}"


class RopeSettings:
    """One model's RoPE: its window, frequencies and axes. It is immutable, and has no device.

    Args:
        head_dim: The channels of one head.
        theta: Pair ``i`` turns by ``theta ** (-2 * i / rotary_dim)`` radians per position.
        scaling: A dict with transformers' keys, such as ``{"rope_type": "linear", "factor": 4}``.
        inv_freq: One frequency per pair, in place of ``theta`` and ``scaling``.
        axes: For each pair, the position axis that drives it.
        pairing: ``"half"``, ``"interleaved"`` or ``"interleaved_to_half"``.
        rotary_dim: How many channels turn, up to 512. The whole head by default.
        rotary_offset: The first channel that turns. A negative one counts from the head's end.
        blocks: Pairs form inside each of this many equal blocks of the window.
    """

    _native: _core.Rope
    _spec: str  # canonical JSON. Pickles and exported programs hold it, so it stays readable.

    def __init__(
        self,
        head_dim: int,
        *,
        theta: float = _DEFAULT_THETA,
        scaling: Mapping[str, Any] | None = None,
        inv_freq: npt.ArrayLike | None = None,
        axes: npt.ArrayLike | None = None,
        pairing: str = "half",
        rotary_dim: int | None = None,
        rotary_offset: int = 0,
        blocks: int = 1,
    ) -> None:
        # The default gives way to inv_freq, and to a rope_theta inside the scaling.
        unused = theta is _DEFAULT_THETA or (inv_freq is not None and theta == _DEFAULT_THETA)
        spec = _keywords_json(
            format=_SPEC_FORMAT,
            head_dim=head_dim,
            **({} if unused else {"theta": theta}),
            scaling=scaling,
            inv_freq=inv_freq,
            axes=axes,
            pairing=pairing,
            rotary_dim=rotary_dim,
            rotary_offset=rotary_offset,
            blocks=blocks,
        )
        self._adopt(_core.Rope.from_spec(spec))

    @classmethod
    def axial(
        cls,
        widths: Sequence[int],
        *,
        theta: float = _DEFAULT_THETA,
        pairing: str = "interleaved",
        blocks: int = 1,
    ) -> Self:
        """A RoPE for images or video, in which axis ``a`` drives a run of ``widths[a]`` channels.

        The frequencies restart in each run. Flux is ``Rope.axial((16, 56, 56))``.
        """
        return cls._from_spec(
            _keywords_json(
                format=_SPEC_FORMAT, widths=widths, theta=theta, pairing=pairing, blocks=blocks
            )
        )

    @classmethod
    def _from_spec(cls, spec: str) -> Self:
        return cls._from_native(_core.Rope.from_spec(spec))

    @classmethod
    def _from_native(cls, native: _core.Rope) -> Self:
        rope = cls.__new__(cls)
        rope._adopt(native)
        return rope

    def _adopt(self, native: _core.Rope) -> None:
        # Plain Python values, which torch.compile can read without calling the extension.
        self._native = native
        self._spec = native.spec()
        self._keywords: dict[str, Any] = json.loads(self._spec)
        self._axes = tuple(native.axes()) or None
        self._needs_seq_len = native.needs_seq_len()
        self._attention_factor = native.attention_factor()
        self._softmax_factor = native.softmax_factor()

    def frequencies(self, seq_len: int | None = None) -> npt.NDArray[np.float64]:
        """Each pair's radians per position, for a sequence of ``seq_len`` or a short one."""
        if seq_len is not None:
            if isinstance(seq_len, bool) or not hasattr(seq_len, "__index__"):
                raise TypeError(f"seq_len must be an int, but got {seq_len!r}")
            seq_len = operator.index(seq_len)
            if not 0 < seq_len < 2**63:
                raise ValueError(f"seq_len must be in [1, 2^63), but got {seq_len}")
        return np.array(self._native.frequencies(seq_len or 0), dtype=np.float64)

    @property
    def head_dim(self) -> int:
        """The channels of one head."""
        return int(self._keywords["head_dim"])

    @property
    def rotary_dim(self) -> int:
        """How many channels turn."""
        return int(self._keywords["rotary_dim"])

    @property
    def rotary_offset(self) -> int:
        """The first channel that turns. A negative one counts from the head's end."""
        return int(self._keywords["rotary_offset"])

    @property
    def pairing(self) -> str:
        """``"half"``, ``"interleaved"`` or ``"interleaved_to_half"``."""
        return str(self._keywords["pairing"])

    @property
    def axes(self) -> tuple[int, ...] | None:
        """The position axis that drives each pair, or None for ordinary positions."""
        return self._axes

    @property
    def attention_factor(self) -> float:
        """The amplitude on cos and sin, at short context. ropekit applies it."""
        return self._attention_factor

    @property
    def softmax_factor(self) -> float:
        """What the caller multiplies its softmax scale by: 1, except in DeepSeek-style models."""
        return self._softmax_factor

    def __repr__(self) -> str:
        keywords = dict(self._keywords)
        del keywords["format"]
        name, first = type(self).__name__, keywords.pop("head_dim")
        defaults = {"rotary_dim": first, "rotary_offset": 0, "blocks": 1}
        if "widths" in keywords:
            name, first = f"{name}.axial", tuple(keywords.pop("widths"))
        rest = [f"{key}={value!r}" for key, value in keywords.items() if value != defaults.get(key)]
        return f"{name}({first}, {', '.join(rest)})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RopeSettings):
            return NotImplemented
        return self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)

    # A pickle holds the public class's name and the spec, and no private name that could change.
    def __getstate__(self) -> str:
        return self._spec

    def __setstate__(self, spec: str) -> None:
        self._adopt(_core.Rope.from_spec(spec))
