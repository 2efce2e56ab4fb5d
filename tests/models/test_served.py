import json
import os
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from helpers import ROOT, read_records, read_summary, run_attack, run_command, run_expecting_error
from model_fixtures import build_small_cnn

from sparsegan.models import ModelOptions, load_model
from sparsegan.models.inference_client import MAX_ATTEMPTS
from sparsegan.utils.errors import QueryLimitError, ServerError

TOKEN = "test-token-123"
MLSERVER = Path(os.environ.get("SPARSEGAN_MLSERVER", ROOT / ".venv/mlserver/bin/mlserver"))
RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse

class Brightest(MLModel):
    async def predict(self, payload):
        images = NumpyCodec.decode_input(payload.inputs[0])
        names = np.array(["red", "green", "blue"])[images.mean((1, 2)).argmax(1)].tolist()
        output = StringCodec.encode_output("label", names, use_bytes=False)
        return InferenceResponse(model_name=self.name, outputs=[output])
"""


class MockHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        description = {"name": "x", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}
        self.send_json(200, {"inputs": [description]})

    def do_POST(self):
        (tensor,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        self.server.image_count += tensor["shape"][0]
        self.server.authorization = self.headers["Authorization"]
        if self.server.statuses:
            return self.send_json(self.server.statuses.pop(), self.server.authorization)
        images = torch.tensor(tensor["data"]).view(tensor["shape"]).permute(0, 3, 1, 2) / 255
        labels = self.server.model(images).argmax(1).tolist()
        output = {"name": "y", "datatype": "INT64", "shape": [len(labels)], "data": labels}
        self.send_json(200, {"outputs": [output]})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("SPARSEGAN_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.model, server.statuses, server.image_count = build_small_cnn().eval(), [], 0
        server.url = f"http://127.0.0.1:{server.server_port}/v2/models/mock"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_query_limit_covers_the_run_and_leaves_no_robust_image(server, data):
    server.statuses = [429, 503]
    run = run_attack(data, "run", "--max_queries", 200, "--num_classes", 10, model=server.url)
    summary, records = read_summary(run), read_records(run)
    assert summary["execution"]["queries"] == server.image_count <= 200
    assert {"fooled", "error"} == set(records["status"])
    assert "max_queries" in records["note"].iloc[-1]
    assert server.authorization == f"Bearer {TOKEN}"
    assert not any(TOKEN.encode() in x.read_bytes() for x in run.rglob("*") if x.is_file())
    run_command("verify", run)


@pytest.mark.parametrize(
    ("status", "message", "attempts"),
    [(503, "attempts", MAX_ATTEMPTS), (307, "Redirects", 1), (401, "TOKEN", 1), (500, "500", 1)],
)
def test_server_errors_are_bounded_and_omit_the_token(server, status, message, attempts):
    server.statuses = [status] * 20
    with pytest.raises(ServerError, match=message) as error:
        load_model(server.url)(torch.zeros(1, 3, 8, 8))
    assert server.image_count == attempts
    assert TOKEN not in str(error.value)


def test_retries_count_as_queries(server):
    server.statuses = [429] * 3
    with pytest.raises(QueryLimitError):
        load_model(server.url, ModelOptions(max_queries=5))(torch.zeros(2, 3, 8, 8))
    assert server.image_count == 4


def test_credentials_in_the_url_are_rejected(server, data, capsys):
    url = server.url.replace("//", "//user:hunter2@")
    message = run_expecting_error(capsys, "attack", "--model", url, "--data", data)
    assert "SPARSEGAN_TOKEN" in message
    assert "hunter2" not in message


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def mlserver_url(tmp_path, monkeypatch):
    if not MLSERVER.exists():
        pytest.skip("needs `make test-server`")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ports = {"http_port": find_free_port(), "grpc_port": find_free_port()}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "metrics_endpoint": None, **ports}
    inputs = [{"name": "images", "datatype": "FP32", "shape": [-1, 8, 8, 3]}]
    model = {"name": "colors", "implementation": "runtime.Brightest", "inputs": inputs}
    Path("runtime.py").write_text(RUNTIME)
    Path("settings.json").write_text(json.dumps(settings))
    Path("model-settings.json").write_text(json.dumps(model))
    url = f"http://127.0.0.1:{ports['http_port']}/v2/models/colors"
    with subprocess.Popen([MLSERVER, "start", tmp_path], stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(requests.ConnectionError):
                    if requests.get(f"{url}/ready", timeout=10).ok:
                        break
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def test_attack_and_verify_class_names_on_mlserver(mlserver_url):
    images = np.full((3, 8, 8, 3), 120, np.uint8) + 10 * np.eye(3, dtype=np.uint8)[:, None, None]
    np.savez("data.npz", x=images, y=np.array(["red", "green", "blue"]))
    run = run_attack("data.npz", model=mlserver_url)
    assert read_records(run)["size"].tolist() == [3, 3, 3]
    run_command("verify", run)
