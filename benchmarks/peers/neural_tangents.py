"""The NTK of three ReLU layers by neural-tangents, which needs an interpreter of its own.

PYTHON -m benchmarks.peers.neural_tangents INPUTS.npy RESULT.npz
"""

import os
import sys
import time

import numpy as np

if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # XLA takes every core that it finds
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(os.environ.get("OMP_NUM_THREADS", 1))])
    import jax

    jax.config.update("jax_enable_x64", True)
    from neural_tangents import stax

    hidden = [layer for _ in range(3) for layer in (stax.Dense(512, W_std=1.5, b_std=0.1), stax.Relu())]
    _, _, kernel = stax.serial(*hidden, stax.Dense(1, W_std=1.5, b_std=0.1))
    kernel, x, times = jax.jit(kernel, static_argnames="get"), jax.numpy.asarray(np.load(sys.argv[1])), []
    for _ in range(4):  # the first compiles
        start = time.perf_counter()
        gram = kernel(x, None, "ntk").block_until_ready()
        times.append(time.perf_counter() - start)
    np.savez(sys.argv[2], gram=gram, seconds=min(times))
