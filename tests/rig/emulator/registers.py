"""The registers of a block: one array per register, one element per thread."""

from __future__ import annotations

import functools

import numpy as np

from .ptx import Unsupported

INTEGERS = {
    f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
}
HALVES = {"f16": "u2", "bf16": "u2", "f16x2": "u4", "bf16x2": "u4"}  # read and written as float32
TYPES = {
    **INTEGERS,
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **{kind: np.dtype(stored) for kind, stored in HALVES.items()},
}
_UNSET = 0x7FF57FF57FF57FF5  # NaN in every float type, and no valid address


@functools.cache
def _literal(text: str, width: int, threads: int) -> np.ndarray:
    if not text.lstrip("-")[0].isdigit():
        raise Unsupported(f"unknown operand `{text}`")
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.full(threads, bits % (1 << 8 * width), f"u{width}")


def _widen(bits: np.ndarray, kind: str) -> np.ndarray:
    bits = bits.view("u2")
    value = (bits.astype("u4") << 16).view("f4") if kind[0] == "b" else bits.view("f2").astype("f4")
    return value.reshape(-1, 2) if kind.endswith("x2") else value


def _narrow(value: np.ndarray, kind: str) -> np.ndarray:
    if kind[0] == "b":
        bits = value.astype("f4").view("u4")
        bits = np.where(np.isnan(value), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
    else:
        bits = value.astype("f2")
    return bits.ravel().view(HALVES[kind])


class Registers:
    """Arrays are replaced and never changed in place, so registers may share one."""

    def __init__(self, widths: dict[str, int], threads: int, preset: dict[str, np.ndarray]) -> None:
        self.widths, self.threads, self.values = widths, threads, dict(preset)
        self.mask: np.ndarray | None = None  # the threads that the current instruction runs on; None for all

    def read(self, name: str, kind: str) -> np.ndarray:
        dtype, value = TYPES[kind], self.values.get(name)
        if value is None:
            if name[0] == "!":
                return ~self.read(name[1:], kind)
            value = _literal(str(_UNSET) if name in self.widths else name, dtype.itemsize, self.threads)
            if kind == "pred":
                return value != 0
        if value.itemsize != dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
        return _widen(value, kind) if kind in HALVES else value.view(dtype)

    def write(self, name: str, kind: str, value: np.ndarray) -> None:
        if name == "_":
            return
        value = _narrow(value, kind) if kind in HALVES else value.astype(TYPES[kind], copy=False)
        if value.itemsize != self.widths[name]:
            value = value.astype(f"u{self.widths[name]}")  # extends the sign of a signed type
        if self.mask is not None:
            bits = "pred" if kind == "pred" else f"b{8 * value.itemsize}"
            value = np.where(self.mask, value.view(TYPES[bits]), self.read(name, bits))
        self.values[name] = value

    def pack(self, names: list[str], kind: str) -> np.ndarray:
        """(threads, bytes): the registers side by side."""
        return np.stack([self.read(name, kind) for name in names], 1).view("u1")

    def unpack(self, names: list[str], kind: str, data: np.ndarray) -> None:
        for name, column in zip(names, data.view(TYPES[kind]).T.copy(), strict=True):
            self.write(name, kind, column)
