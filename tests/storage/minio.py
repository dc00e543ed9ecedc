"""A private MinIO on loopback, and a proxy in front of it that can fail or delay requests."""

import http.client
import http.server
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET, USER, SECRET = "models", "tester", "not-a-real-secret-0123456789"


def environment(endpoint):
    """Nothing of the user's own settings, and no way to another host."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def use(monkeypatch, endpoint):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)


class Minio:
    """The tests' own view of the bucket, which goes past the proxy."""

    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"
        config = Config(retries={"total_max_attempts": 1}, proxies={}, s3={"addressing_style": "path"})
        session = boto3.Session(USER, SECRET, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint, config=config)

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def upload(self, folder, prefix):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def download(self, prefix, folder):
        for name in self.listing(prefix):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.get(f"{prefix}/{name}"))
        return folder

    def listing(self, prefix):
        """Each object's name below the prefix -> its ETag and time."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        found = (one for page in pages for one in page.get("Contents", []))
        return {one["Key"].removeprefix(f"{prefix}/"): (one["ETag"], one["LastModified"]) for one in found}

    def uploads(self, prefix):
        """MinIO takes a prefix here only if it is a whole key."""
        found = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [one["Key"] for one in found if one["Key"].startswith(f"{prefix}/")]


@contextmanager
def running(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    own = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    words = ["minio", "server", "--quiet", "--certs-dir", folder / "certs", f"--address=127.0.0.1:{port}", folder / "d"]
    process = subprocess.Popen(words, env=os.environ | own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        minio = Minio(port)
        while True:
            assert process.poll() is None, "minio did not start"
            with suppress(BotoCoreError, ClientError):
                minio.client.create_bucket(Bucket=BUCKET)
                break
            time.sleep(0.1)
        yield minio
    finally:
        process.terminate()
        process.wait()


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *words):
        pass

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)

    def finish(self):
        self.upstream.close()
        super().finish()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return
        with self.server.lock:
            self.server.requests.append((self.command, self.path))
            number = len(self.server.requests)
        fault = self.server.fault(number, self.command, self.path)
        status, headers, data = 503, [("Content-Length", "0")], b""
        if fault != "503":
            del self.headers["Expect"]
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            answer = self.upstream.getresponse()
            status, headers, data = answer.status, answer.getheaders(), answer.read()
        self.close_connection = fault in ("lost", "cut")
        if fault == "lost":
            return
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
            else:
                self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(number, method, path)` sees each request first. It gives None, "503", "lost" for a request that is
    carried out and not answered, or "cut" for half an answer."""

    request_queue_size = 256

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.lock = minio.port, threading.Lock()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.aim(None)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def aim(self, fault):
        self.requests, self.fault = [], fault or (lambda *request: None)

    def handle_error(self, request, address):
        """A client that was killed."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
