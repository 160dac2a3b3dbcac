"""Print the versions and the CPU with which the tables are measured.

python -m benchmarks.environment
"""

from __future__ import annotations

import platform
from importlib.metadata import version

from joblib import cpu_count
from llvmlite.binding import get_host_cpu_name

import scdensmap
from benchmarks import harness

_LIBRARIES = ("numba", "numpy", "scipy", "anndata", "scanpy")
_PEERS = ("manifolds-rs", "umap-learn", "fastumap")


def main() -> None:
    """Print a Markdown table."""
    libraries, peers = (
        ", ".join(f"{name} {version(name)}" for name in names) for names in (_LIBRARIES, _PEERS)
    )
    row = {
        "scdensmap": scdensmap.__version__,
        "Python": platform.python_version(),
        "Libraries": libraries,
        "Peers": peers,
        "CPU": f"{cpu_count()} cores, {platform.machine()} ({get_host_cpu_name()})",
    }
    harness.print_table([row])


if __name__ == "__main__":
    main()
