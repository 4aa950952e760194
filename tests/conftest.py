"""Sets JAX and Hypothesis up, and runs each test that takes `backend` on every back end."""

import os

import hypothesis
import jax
import pytest

# The workers of pytest-xdist inherit these, and share one GPU and the machine's cores.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped where there is none")
    config.addinivalue_line("markers", "sanitize: tiny launches for compute-sanitizer to watch")
    config.addinivalue_line("markers", "parity: needs PyTorch and 5 GB of models; see make parity")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        import support  # Imports the package, which must follow the settings above.

        kernels = pytest.param(support.KERNELS, marks=pytest.mark.gpu)
        metafunc.parametrize("backend", [support.REFERENCE, kernels], ids=["reference", "kernels"])


@pytest.fixture
def calls():
    """Runs the test on the CPU through the custom calls, and lists those that were executed."""
    import stand_in
    import support

    with support.on_cpu(), stand_in.enabled() as calls:
        yield calls


def pytest_collection_modifyitems(items):
    if jax.default_backend() == "gpu":
        return
    # One skip for each test function says as much as one for each of its cases.
    skip = pytest.mark.skip(reason=f"needs a CUDA GPU, and JAX found only {jax.default_backend()}")
    kept, skipped = [], set()
    for item in items:
        if item.get_closest_marker("gpu"):
            if item.function in skipped:
                continue
            skipped.add(item.function)
            item.add_marker(skip)
        kept.append(item)
    items[:] = kept
