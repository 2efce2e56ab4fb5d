"""A mock of the W&B server API that the client uses, on loopback."""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    files: dict = field(default_factory=lambda: defaultdict(list))
    exit_code: int | None = None

    def read_rows(self, name="wandb-history.jsonl"):
        return [json.loads(line) for line in self.files[name]]

    @property
    def summary(self):
        return self.read_rows("wandb-summary.json")[-1]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


class MockWandbServer(ThreadingHTTPServer):
    """While `is_responding` is clear, it accepts requests but does not respond."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.used_artifacts, self.is_responding = {}, [], threading.Event()
        self.is_responding.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Ignore the disconnects of clients that timed out."""

    def handle_graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        if operation == "UpsertBucket":
            return {"upsertBucket": {"bucket": self.upsert_run(variables), "inserted": True}}
        if operation == "RunResumeStatus":
            return {
                "model": {
                    "id": "p",
                    "name": variables["project"],
                    "bucket": self.get_resume_status(variables),
                }
            }
        if operation == "CreateRunFiles":
            files = [
                {"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":  # COMMITTED skips the upload
            sequence = {"latestArtifact": None}
            artifact = {"id": variables["input"]["artifactCollectionName"], "state": "COMMITTED"}
            return {"createArtifact": {"artifact": {**artifact, "artifactSequence": sequence}}}
        if operation == "UseArtifact":
            self.used_artifacts.append(variables["input"]["artifactID"])
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}"}}
        return {"project": None, "artifact": None}

    def upsert_run(self, variables):
        key = variables.get("id") or f"{variables['project']}/{variables['name']}"
        run = self.runs.setdefault(key, StoredRun())
        run.fields |= {name: value for name, value in variables.items() if value is not None}
        project, name = key.split("/")
        owner = {"id": "p", "name": project, "entity": {"id": "e", "name": "me"}}
        return {"id": key, "name": name, "displayName": run.fields.get("displayName"),
                "sweepName": run.fields.get("sweep"), "project": owner}  # fmt: skip

    def get_resume_status(self, variables):
        key = f"{variables['project']}/{variables['name']}"
        if not (run := self.runs.get(key)):
            return None
        history = run.files["wandb-history.jsonl"]
        return {
            "id": key,
            "name": variables["name"],
            "displayName": run.fields.get("displayName"),
            "config": run.fields.get("config"),
            "tags": run.fields.get("tags", []),
            "summaryMetrics": (run.files["wandb-summary.json"] or ["{}"])[-1],
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def write_file_stream(self, key, body):
        """Overwrite each file's lines from the offset that the client sends."""
        run = self.runs[key]
        for name, chunk in body.get("files", {}).items():
            run.files[name][chunk["offset"] :] = chunk["content"]
        run.exit_code = body.get("exitcode", run.exit_code)
        return {"exitcode": None, "limits": {}}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request_body = (
            gzip.decompress(request_body)
            if self.headers.get("Content-Encoding") == "gzip"
            else request_body
        )
        self.server.is_responding.wait()
        response = {}
        if self.path == "/graphql":
            body = json.loads(request_body)
            response = {
                "data": self.server.handle_graphql(body["query"], body.get("variables") or {})
            }
        elif self.path.endswith("/file_stream"):
            response = self.server.write_file_stream(
                "/".join(self.path.split("/")[3:5]), json.loads(request_body)
            )
        response_body = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        self.wfile.write(response_body)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
