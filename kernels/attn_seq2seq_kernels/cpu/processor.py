"""The processor that Numba compiles for, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can change."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


HAS_AVX2 = _has("avx2") and _has("fma")
HAS_AVX512 = _has("avx512f")
