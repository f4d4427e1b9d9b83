"""Making numpy round alike on every x86-64 host.

numpy and OpenBLAS choose their kernels by the processor. A last digit then moves a few bits across the edge
of a band of risk, and every draw of a campaign changes with the sizes of its strata.
"""

import numpy as np


def portable_numpy() -> dict[str, str]:
    """An environment that keeps both to their AVX2 kernels. It is empty on a processor that lacks those."""
    simd = np.show_config(mode="dicts")["SIMD Extensions"]
    if not {"AVX2", "X86_V3"} & {*simd.get("baseline", ()), *simd.get("found", ())}:
        return {}
    optional = (*simd.get("found", ()), *simd.get("not found", ()))
    wider = [name for name in optional if name.startswith(("AVX512", "X86_V4"))]
    return {
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": " ".join(wider),
        "NPY_ENABLE_CPU_FEATURES": "",
    }
