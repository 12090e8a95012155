"""Bindings to the kernel libraries of the `kernels` extra. Each is a candidate for `choices`.

A binding imports its library only when it is called, which is first in a trial. So a library that
cannot load or compile here is a candidate that failed, and no reason for a worker not to start.
"""

import functools
from importlib import metadata

# By each library's name as a candidate.
DISTRIBUTIONS = {"flashinfer": "flashinfer-python", "humming": "humming-kernels", "fla": "fla-core"}


@functools.cache
def installed() -> dict[str, str]:
    """The version of each library that is installed."""
    return {
        name: found.version
        for name, distribution in DISTRIBUTIONS.items()
        for found in metadata.distributions(name=distribution)
    }
