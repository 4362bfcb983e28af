"""The hardware, the versions, and the best rates of arithmetic and memory traffic that this machine shows."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.measure import Clock

PACKAGES = "pathkernel", "torch", "scikit-learn", "transformers", "captum", "bergson", "cleanlab", "laplace-torch"
ARRAYS = 2**18, 2**22, 2**24, 2**26, 2**28  # bytes: from what a core's cache holds to what no cache does


@dataclass(frozen=True)
class Machine:
    rates: dict[torch.dtype, float]  # FLOP/s
    bandwidths: dict[int, float]  # bytes read and written in a second, by the size of the array

    def arithmetic(self, flops, dtype=torch.float32):
        return flops / self.rates[dtype]

    def traffic(self, size):
        """Seconds to read and write an array of `size` bytes. It gets the rate of the next smaller one measured."""
        measured = max((each for each in self.bandwidths if each <= size), default=min(self.bandwidths))
        return 2 * size / self.bandwidths[measured]


def fastest(work, repeats):
    times, clock = [], Clock()
    for _ in range(repeats):
        with clock:
            work()
        times.append(clock.seconds)
    return min(times)


def product_rate(dtype, device):
    """The best of the libraries at hand, which differ severalfold on some processors."""
    size = 768 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    products = [partial(torch.mm, a, b)]
    if device == "cpu":
        products.append(partial(np.matmul, a.numpy(), b.numpy()))
        if dtype == torch.float32 and torch.backends.mkldnn.is_available():
            products.append(partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], ""))
    return 2 * size**3 / min(fastest(product, 8) for product in products)


def bandwidth(size, device):
    return 2 * size / fastest(torch.ones(size // 4, device=device).neg_, min(200, max(4, 2**29 // size)))


@cache
def machine(device="cpu"):
    rates = {dtype: product_rate(dtype, device) for dtype in (torch.float32, torch.float64)}
    found = [bandwidth(size, device) for size in ARRAYS]
    # A small array is never held to a lower rate than a larger one, whose passes hide the cost of the call.
    return Machine(rates, {size: max(found[place:]) for place, size in enumerate(ARRAYS)})


def processor():
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor()


def version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def description(device):
    """Pairs of a heading and a text."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    yield "Processor", f"{processor()} ({torch.backends.cpu.get_cpu_capability()}), {memory / 1e9:.0f} GB of memory"
    yield "Threads, and cores open to them", f"{torch.get_num_threads()}, {cores}"
    if device != "cpu":
        yield "GPU", torch.cuda.get_device_name(device)
    yield "Versions", ", ".join([f"Python {platform.python_version()}", *map(version, PACKAGES)])
    for each in dict.fromkeys(["cpu", device]):
        single, double = (rate / 1e9 for rate in machine(each).rates.values())
        yield f"Matrix product, {each}", f"{single:.0f} GFLOP/s in float32, {double:.0f} in float64"
        speeds = (f"{rate / 1e9:.0f} on {size / 2**20:g} MiB" for size, rate in machine(each).bandwidths.items())
        yield f"Update in place, {each}", "GB/s read and written: " + ", ".join(speeds)
