"""The examples that fine-tune and serve an encoder, run as their users would."""

import runpy
import socket
import sys
import threading
from concurrent import futures
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from jax_fused_bert.text import batching
from support import text_model
from support.text_model import TEXTS, assert_embeddings, oracle, unit

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """Each shape on each device is a compilation."""
    monkeypatch.setattr(batching, "_REFERENCE_SHAPES", ((1024, 64),))
    monkeypatch.setattr(jax, "local_devices", lambda backend="cpu": jax.devices(backend)[:1])


def test_fine_tuning_learns_and_saves(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(f"{EXAMPLES}/finetune_embeddings.py")
    pairs, output = example["examples"](), tmp_path / "trained"
    start = text_model.untrained(tmp_path / "untrained", [*pairs, *pairs.values()])
    options = ["--steps=60", "--learning-rate=3e-3", "--dtype=float32", f"--output={output}"]
    monkeypatch.setattr(sys, "argv", ["", str(start), *options])
    example["main"]()
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert after > 2 * before
    encoder = fb.TextEncoder(output)
    scores = encoder.similarity(encoder.encode(list(pairs)), encoder.encode(pairs.values()))
    assert np.mean(scores.argmax(1) == np.arange(len(pairs))) > 0.3  # Of 400 names.


@pytest.fixture
def client(load):
    openai, uvicorn = map(pytest.importorskip, ("openai", "uvicorn"))
    app = runpy.run_path(f"{EXAMPLES}/embeddings_server.py")["make_app"](load({}), "tiny")
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    # The socket listens already, so a request waits in its queue until the server has started.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)  # No proxy of the environment.
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key="unused", http_client=direct) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_the_server_answers_the_official_client(client):
    def embed(texts, **options):
        response = client.embeddings.create(input=texts, **{"model": "tiny"} | options)
        assert [x.index for x in response.data] == list(range(len(response.data)))
        return np.array([x.embedding for x in response.data], np.float32), response.usage

    expected = oracle(TEXTS)
    for options in ({}, {"encoding_format": "float"}):  # The client's default is base64.
        rows, usage = embed(TEXTS, **options)
        assert_embeddings(rows, unit(expected))
        assert usage.total_tokens == 5 + 2 + 3 + 24 + 4
    assert_embeddings(embed(TEXTS, dimensions=8)[0], unit(expected[:, :8]))
    with futures.ThreadPoolExecutor(len(TEXTS)) as pool:
        rows = np.concatenate([rows for rows, _ in pool.map(embed, TEXTS)])
    assert_embeddings(rows, unit(expected))

    for options, status, message in [
        ({"model": "another"}, 404, "only the model tiny"),
        ({"dimensions": 65}, 400, "from 1 to 64"),
        ({"texts": [[1, 2]]}, 422, "valid string"),
        ({"extra_headers": {"Host": "elsewhere.invalid"}}, 400, "host"),
    ]:
        with pytest.raises(pytest.importorskip("openai").APIStatusError) as error:
            embed(**{"texts": "a"} | options)
        assert error.value.status_code == status
        assert message in error.value.response.text
