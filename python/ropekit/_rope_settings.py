"""Making and describing a Rope. Arguments go to C++ as JSON, and are checked there."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ropekit import _core, _gguf
from ropekit._arrays import index_of

if TYPE_CHECKING:
    from typing_extensions import Self

_SPEC_FORMAT = 2
_DEFAULT_THETA = 10000.0
_DEFAULT_AMPLITUDE = 1.0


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


def _length_of(seq_len: Any) -> int:
    """The C ABI reads 0 as "not given"."""
    if seq_len is None:
        return 0
    length = index_of(seq_len, "seq_len")
    if not 0 < length < 2**63:
        raise ValueError(f"seq_len must be in [1, 2^63), but got {length}")
    return length


def _config_value(value: Any) -> Any:
    """A config may hold anything, such as a dtype, in the keys that don't concern RoPE."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return _plain(value) if hasattr(value, "tolist") or isinstance(value, Mapping) else str(value)


def _config_source(config: Any) -> tuple[bytes, bool]:
    """The config's path or its JSON, and whether it is the path."""
    if isinstance(config, str | os.PathLike):
        if not os.path.exists(config):
            message = "No such config file or folder (ropekit downloads nothing)"
            raise FileNotFoundError(errno.ENOENT, message, os.fspath(config))
        return os.fsencode(config), True
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise TypeError(
            "config must be a path, a dict or a transformers config, "
            f"but got {type(config).__name__}"
        )
    try:
        return json.dumps(config, default=_config_value, skipkeys=True).encode(), False
    except RecursionError:
        raise ValueError("the config is nested too deeply") from None


def describe_config(config: Any, **overrides: Any) -> dict[str, Any]:
    """All that a config says of RoPE. It takes and refuses what ``Rope.from_config`` does.

    The result holds only JSON's types:

    - ``model_type``: the language model's, or None.
    - ``needs_layer_type``: whether ``from_config`` must be told a layer type.
    - ``ignored_keys``: keys that speak of RoPE, and that change nothing or that overrides settle.
    - ``positions``: for an image or video model, how it makes them.
    - ``vision``: for a model with a vision tower that ropekit reads, the tower's description.
    - ``layer_types``: one dict for each type of attention layer, with:

      - ``layer_type``: its name, or None where the model has no layer types.
      - ``layers``, ``layers_without_rope``: the indices of its layers that rotate and that
        don't, or None where the config does not tell.
      - ``settings``: the keywords for ``Rope(**settings)``, or None for a type with no RoPE,
        which then has none of the keys below. ``head_dim``, ``pairing``, ``rotary_dim``,
        ``rotary_offset``, ``blocks`` and one of ``theta`` and ``inv_freq`` are always there;
        ``scaling`` and ``axes`` only where they apply.
      - ``spec``: the same, for ``Rope._from_spec``.
      - ``frequencies`` and ``attention_factor`` at short context, ``softmax_factor`` and
        ``needs_seq_len``.
      - ``from_defaults``: the names of the settings that came, wholly or in part, from the model
        type and not from the file.
    """
    if _gguf.is_gguf(config):
        return _gguf.describe(config, overrides, describe_config)
    description = _core.Rope.describe_config(*_config_source(config), _keywords_json(**overrides))
    return dict(json.loads(description))


class RopeSettings:
    """One model's RoPE: its window, frequencies and axes. It is immutable, and has no device.

    Args:
        head_dim: The channels of one head.
        theta: Pair ``i`` turns by ``theta ** (-2 * i / rotary_dim)`` radians per position.
        scaling: A dict with transformers' keys, such as ``{"rope_type": "linear", "factor": 4}``.
        inv_freq: One frequency per pair, in place of ``theta`` and ``scaling``.
        attention_factor: The amplitude on cos and sin, beside ``inv_freq``.
        axes: For each pair, the position axis that drives it. If ``inv_freq`` restarts on another
            axis, as in an image model, each call must give ``positions``.
        pairing: ``"half"``, ``"interleaved"`` or ``"interleaved_to_half"``.
        rotary_dim: How many channels turn, up to 512. The whole head by default, and 0 for a layer
            without RoPE.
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
        attention_factor: float = _DEFAULT_AMPLITUDE,
        axes: npt.ArrayLike | None = None,
        pairing: str = "half",
        rotary_dim: int | None = None,
        rotary_offset: int = 0,
        blocks: int = 1,
    ) -> None:
        # The default gives way to inv_freq, and to a rope_theta inside the scaling.
        unused = theta is _DEFAULT_THETA or (inv_freq is not None and theta == _DEFAULT_THETA)
        has_amplitude = attention_factor is not _DEFAULT_AMPLITUDE
        spec = _keywords_json(
            format=_SPEC_FORMAT,
            head_dim=head_dim,
            **({} if unused else {"theta": theta}),
            scaling=scaling,
            inv_freq=inv_freq,
            **({"attention_factor": attention_factor} if has_amplitude else {}),
            axes=axes,
            pairing=pairing,
            rotary_dim=rotary_dim,
            rotary_offset=rotary_offset,
            blocks=blocks,
        )
        self._adopt(_core.Rope.from_spec(spec))

    @classmethod
    def from_config(cls, config: Any, *, layer_type: str | None = None, **overrides: Any) -> Self:
        """A model's RoPE, or a ValueError that says why it can't be told.

        Args:
            config: The path of a config.json, its folder or a GGUF file; a dict; or a transformers
                config.
            layer_type: Such as ``"sliding_attention"``. Required where layer types differ.
                ``"vision"`` gives the vision tower of a multimodal model.
            overrides: Keywords of ``Rope``, which replace what the config says.
        """
        if layer_type is not None and not isinstance(layer_type, str):
            raise TypeError(f"layer_type must be a string, but got {layer_type!r}")
        if _gguf.is_gguf(config):
            return cls._from_spec(_gguf.spec_of(describe_config(config, **overrides), layer_type))
        native = _core.Rope.from_config(
            *_config_source(config), _keywords_json(**overrides), layer_type
        )
        return cls._from_native(native)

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
        self._attention_factor = native.attention_factor()
        self._softmax_factor = native.softmax_factor()

    def frequencies(self, seq_len: int | None = None) -> npt.NDArray[np.float64]:
        """Each pair's radians per position, for a sequence of ``seq_len`` or a short one."""
        return np.array(self._native.frequencies(_length_of(seq_len)), dtype=np.float64)

    def device_frequencies(self, seq_len: int | None = None) -> bytes:
        """The ``ropekit_device_frequencies`` that a kernel passes to ``ropekit/device.hpp``.

        ``seq_len`` is as in a call, so dynamic NTK and LongRoPE require it.
        """
        return self._native.device_frequencies(_length_of(seq_len))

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
