"""A Hugging Face hub on this machine, with one model whose branch a test can move."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import transformers.utils.hub

NAME = "someone/tiny"


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub:
    def __init__(self):
        self.commits = {}
        self.requests = []
        self.lists_files = True
        self.is_down = False
        self.after_download = lambda file: None

    def push(self, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.main = _digest(b"".join(files.values()))
        self.commits[self.main] = files

    def answer(self, method, path):
        """The status, headers and body."""
        self.requests.append(path)
        if self.is_down:
            return 403, {}, b""
        kind, revision, file = [*path.partition(f"{NAME}")[2][1:].split("/", 2), "", ""][:3]
        commit = self.main if revision in ("main", "") else revision
        files = self.commits[commit]
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve" and file in files:
            if method == "GET":
                self.after_download(file)
            return 200, headers | {"ETag": _digest(files[file])}, files[file]
        if kind == "resolve" or file:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if not self.lists_files:
            return 403, {}, b""
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
            for name, content in files.items()
        ]
        return 200, {}, json.dumps(tree if kind == "tree" else {"id": NAME, "sha": commit}).encode()


@contextmanager
def serving(cache, monkeypatch):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            server.shutdown()
