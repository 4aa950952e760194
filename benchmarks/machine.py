"""What the benchmarks run on."""

import importlib.metadata
import subprocess

import jax

import jax_fused_bert as fb


def _capability() -> str | None:
    return getattr(jax.devices()[0], "compute_capability", None)


def sm() -> int | None:
    """The compute capability, as in 86 for 8.6, or None without a GPU."""
    return int(capability.replace(".", "")) if (capability := _capability()) else None


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(query, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _version() -> str:
    try:
        return importlib.metadata.version("jax-fused-bert")
    except importlib.metadata.PackageNotFoundError:
        return "from a source folder"


def description() -> dict[str, str]:
    gpu = {"compute capability": str(_capability()), "driver": _driver()} if sm() else {}
    version = _version() + ("" if fb.list_kernels() else " without kernels")
    return {
        "device": jax.devices()[0].device_kind,
        **gpu,
        "jax": jax.__version__,
        "jax_fused_bert": version,
    }
