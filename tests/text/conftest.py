import jax
import jax.numpy as jnp
import pytest

import jax_fused_bert as fb
from support import text_model
from support.text_model import MODEL


@pytest.fixture
def load(tmp_path):
    """Makes a float32 encoder of the tiny model and any more JSON files."""

    def load(files, model=MODEL, **options):
        return fb.TextEncoder(text_model.write(tmp_path, files, model), jnp.float32, **options)

    with jax.default_matmul_precision("highest"):
        yield load
