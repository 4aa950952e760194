"""Models on the Hub, by the real client and a server on the loopback interface."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

import jax_fused_bert as fb
from jax_fused_bert.bert.files import ModelFiles
from support import families

NAME, COMMIT = "someone/tiny", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlparse(self.path).path
        hub.requests.append(path)
        status, body, headers = 404, b"", {}
        if hub.failure:
            status = hub.failure
        elif "/tree/" in path and hub.lists:
            entry = {"type": "file", "oid": "b" * 40, "size": 1}
            listing = [entry | {"path": file.name} for file in hub.folder.iterdir()]
            status, body = 200, json.dumps(listing).encode()
        elif "/resolve/" in path and (file := hub.folder / path.split("/", 5)[-1]).is_file():
            status, body = 200, file.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        elif "/resolve/" in path and hub.marks:
            headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `folder`. A mirror need not mark what is absent as the Hub does, or list files."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(folder=tmp_path / "model", requests=[])
        vars(server).update(marks=False, lists=False, failure=None)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("failure", [401, 503])
def test_a_reranker_that_another_program_cached_loads_without_the_hub(hub, failure):
    families.variant(hub.folder, "bert", "sequence_classification")
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.failure = failure
    assert fb.Bert.from_pretrained(NAME).head is not None
    files = ModelFiles(NAME)
    assert files.find("config.json") and files.find("modules.json") is None
    hub.requests.clear()
    with pytest.raises(FileNotFoundError, match=r"tokenizer_config\.json is not in the .* cache"):
        files.find("tokenizer_config.json")
    assert not hub.requests


@pytest.mark.parametrize("record", ["marks", "lists", None])
def test_an_encoder_s_modules_are_absent_only_if_the_cache_knows_so(hub, record):
    families.variant(hub.folder, "bert")
    hub.marks, hub.lists = record == "marks", record == "lists"
    fb.Bert.from_pretrained(NAME)
    assert ModelFiles(NAME).find("modules.json") is None
    hub.failure = 503
    fb.Bert.from_pretrained(NAME)
    if record:
        assert ModelFiles(NAME).find("modules.json") is None
    else:
        with pytest.raises(FileNotFoundError, match=r"modules\.json is not in the .* cache"):
            ModelFiles(NAME).find("modules.json")


@pytest.mark.parametrize("name", ["modules.json", "added_tokens.json"])
def test_a_listed_file_is_never_taken_to_be_absent(hub, name, capfd):
    (families.variant(hub.folder, "bert", "sequence_classification") / name).write_text("{}")
    hub.lists = True
    fb.Bert.from_pretrained(NAME)
    assert "Fetching" not in capfd.readouterr().err
    hub.failure = 503
    with pytest.raises(FileNotFoundError, match=f"{name} is not in the .* cache"):
        ModelFiles(NAME).find(name)


def test_what_is_not_cached_is_out_of_reach_rather_than_absent(hub):
    families.variant(hub.folder, "bert")
    hub.failure = 503
    with pytest.raises(FileNotFoundError, match="the Hub did not provide it"):
        ModelFiles(NAME).find("added_tokens.json")
    hub.failure = None
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.failure = 503
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is not in the .* cache"):
        fb.Bert.from_pretrained(NAME)


def test_an_adapter_on_the_hub_is_refused(hub):
    (families.variant(hub.folder, "bert") / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="PEFT adapter"):
        fb.Bert.from_pretrained(NAME)
