"""Time the compiled engine's own matrix product against SciPy's BLAS, on one thread, from inside compiled code.

python benchmarks/matmul.py
"""

import timeit
from functools import partial

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that Numba calls, so that its threads can be limited)
import torch as th
from threadpoolctl import threadpool_limits

from sb3_dqn_lessons.agent.compiled.simd import matmul

REPEAT_COUNT = 2_000


@numba.njit
def run_compiled_product(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    rows, terms = np.arange(len(a)), np.arange(len(b))
    for _ in range(REPEAT_COUNT):
        matmul(c, a, b, rows, terms, False)


@numba.njit
def run_blas_product(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for _ in range(REPEAT_COUNT):
        np.dot(a, b, c)


if __name__ == "__main__":
    print("| Layer, on 64 transitions | Ours | BLAS |\n|---|--:|--:|")
    for n_in, n_out in (4, 64), (64, 64), (64, 2), (128, 128):
        arrays = [th.randn(shape).numpy() for shape in ((n_out, 64), (n_out, n_in), (n_in, 64))]
        with threadpool_limits(1):
            times = [
                min(timeit.repeat(partial(f, *arrays), number=1)) / REPEAT_COUNT * 1e6
                for f in (run_compiled_product, run_blas_product)
            ]
        print(f"| {n_in} to {n_out} | {times[0]:.2f} µs | {times[1]:.2f} µs |")
