"""A stand-in for the Hub on loopback, with the routes that its client needs to publish `org/model`."""

import base64
import hashlib
import http.server
import json
import re
import threading
import uuid
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

TOKEN = "hf_not_a_real_token"


def _is_large(name):
    return name.endswith(".safetensors")


class _Answer(http.server.BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        fault = hub.fault(path)
        if isinstance(fault, tuple):
            status, headers, data = (*fault, {})
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}" and not path.startswith("/upload/"):
            status, headers, data = 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, {}
        else:
            status, headers, data = hub.route(path, body, self.headers)
        if fault == "lost":
            return
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer


class Hub(http.server.ThreadingHTTPServer):
    """`fault(path)` gives None, a status with headers, or "lost" for a request that lands and is not answered."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.private, self.commits, self.branches, self.large = None, {}, {}, {}
        self.requests, self.fault = [], lambda path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def use(self, monkeypatch):
        """For this process, which may have imported the client already, and for its children."""
        template = f"{self.endpoint}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        settings = {"ENDPOINT": self.endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            for module in (constants, huggingface_hub.hf_api, huggingface_hub.file_download):  # old clients copy them
                monkeypatch.setattr(module, name, value, raising=False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.endpoint)
        assert huggingface_hub.hf_hub_url("org/model", "config.json").startswith(self.endpoint)
        assert huggingface_hub.HfApi().endpoint == self.endpoint
        variables = {"HF_ENDPOINT": self.endpoint, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    def create(self, private, files=()):
        self.private = private
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs", **dict(files)})

    def commit(self, branch, files):
        sha = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[sha] = files
        self.branches.setdefault(branch, []).append(sha)
        return sha

    def files(self, branch):
        return self.commits[self.branches[branch][-1]]

    def route(self, path, body, headers):
        if path == "/api/repos/create":
            asked = json.loads(body)
            self.create(asked.get("private") or asked.get("visibility") == "private")
            return 200, {}, {"url": f"{self.endpoint}/org/model"}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path.startswith("/upload/"):
            self.large[hashlib.sha256(body).hexdigest()] = body
            return 200, {}, {}
        if self.private is None or "/org/model" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        if path.endswith("/objects/batch"):
            wanted = json.loads(body)["objects"]
            upload = {"actions": {"upload": {"href": f"{self.endpoint}/upload/it"}}}
            return 200, {}, {"objects": [one | ({} if one["oid"] in self.large else upload) for one in wanted]}
        verb, revision, name = re.fullmatch(r"(?:/api/models)?/org/model/(\w+)/([^/]+)/?(.*)", path).groups()
        if verb == "branch":
            self.branches.setdefault(revision, [json.loads(body).get("startingPoint") or self.branches["main"][-1]])
            return 200, {}, {}
        sha = self.branches[revision][-1] if revision in self.branches else revision
        if sha not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if verb == "resolve":
            first, last = map(int, re.findall("[0-9]+", headers["Range"]))
            return 206, {}, self.commits[sha][name][first : last + 1]
        return getattr(self, f"_{verb}")(revision, sha, body)

    def _revision(self, revision, sha, body):
        siblings = []
        for name, data in self.commits[sha].items():
            large = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
            entry = {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(data).hexdigest()}
            siblings.append(entry | ({"lfs": large} if _is_large(name) else {}))
        about = {"id": "org/model", "sha": sha, "private": self.private, "lastModified": "2100-01-01T00:00:00.000Z"}
        return 200, {}, about | {"siblings": siblings}

    def _commits(self, revision, sha, body):
        about = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
        return 200, {}, [{"id": one, **about} for one in reversed(self.branches[revision])]

    def _preupload(self, revision, sha, body):
        modes = {one["path"]: "lfs" if _is_large(one["path"]) else "regular" for one in json.loads(body)["files"]}
        return 200, {}, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in modes]}

    def _commit(self, revision, sha, body):
        files = dict(self.commits[sha])
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", sha) != sha:
                return 412, {}, {}
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                data = self.large[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                files[value["path"]] = data
        sha = self.commit(revision, files)
        return 200, {}, {"commitOid": sha, "commitUrl": f"{self.endpoint}/org/model/commit/{sha}"}
