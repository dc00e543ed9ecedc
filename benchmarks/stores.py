"""`convert` to and from a private MinIO beside s5cmd, with a delay added to each round trip.

    python -m benchmarks.stores --gb 2 --delay-ms 30

It needs `minio` and `s5cmd` on the PATH, and Linux.
"""

import argparse
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.storage import minio

HIDDEN, FFN, VOCABULARY = 2048, 8192, 512


def write_llama(folder, layers):
    """Layers of 134 MB, a file each."""
    outer = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    inner = {f"self_attn.{letter}_proj": (HIDDEN, HIDDEN) for letter in "qkvo"}
    inner |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
    inner |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    files = [outer, *({f"model.layers.{at}.{name}": shape for name, shape in inner.items()} for at in range(layers))]
    values = np.random.default_rng(0).integers(0, 0x3C00, FFN * HIDDEN, np.uint16).view(np.float16)
    folder.mkdir()
    homes = {}
    for number, shapes in enumerate(files):
        tensors = {f"{name}.weight": values[: np.prod(shape)].reshape(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        homes |= dict.fromkeys(tensors, f"{number}.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16", "hidden_size": HIDDEN}
    config |= {"intermediate_size": FFN, "num_hidden_layers": layers, "num_attention_heads": 32}
    config |= {"vocab_size": VOCABULARY, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


class Delaying(socketserver.BaseRequestHandler):
    """Holds back what a client sends after the server has spoken. The bytes stay in the kernel."""

    def handle(self):
        self.has_answered = True
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self.relay, args=(upstream, self.request, False), daemon=True)
            back.start()
            self.relay(self.request, upstream, True)
            back.join()

    def relay(self, source, target, is_request):
        reading, writing = os.pipe()
        with suppress(OSError):
            while left := os.splice(source.fileno(), writing, 1 << 20):
                if is_request and self.has_answered:
                    time.sleep(self.server.delay)
                self.has_answered = not is_request
                while left:
                    left -= os.splice(reading, target.fileno(), left)
            target.shutdown(socket.SHUT_WR)
        os.close(reading)
        os.close(writing)


def timed(words, environment):
    """Seconds with the flush, and MiB."""
    os.sync()
    began = time.monotonic()
    done = subprocess.run(["/usr/bin/time", "-f", "%M", *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    os.sync()
    return time.monotonic() - began, int(done.stderr.split()[-1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--delay-ms", type=float, nargs="+", default=[0, 30])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    socketserver.TCPServer.request_queue_size = 512
    with (
        tempfile.TemporaryDirectory() as scratch,
        minio.running(Path(scratch)) as server,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Delaying) as proxy,
    ):
        proxy.upstream, proxy.daemon_threads = server.port, True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        model, fetched = Path(scratch, "model"), Path(scratch, "fetched")
        write_llama(model, max(1, round(options.gb / 0.134)))
        source, sent = server.upload(model, "in"), f"s3://{minio.BUCKET}/sent"
        convert = [sys.executable, "-m", "ckptjobs", "convert"]
        ways = {
            "to the bucket": ([*convert, model, sent], ["s5cmd", "cp", f"{model}/", f"{sent}/"]),
            "from the bucket": ([*convert, source, fetched], ["s5cmd", "cp", f"{source}/*", f"{fetched}/"]),
        }
        for delay in options.delay_ms:
            proxy.delay = delay / 1000
            endpoint = f"http://127.0.0.1:{proxy.server_address[1]}" if delay else server.endpoint
            environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
            environment |= minio.environment(endpoint) | {"S3_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1"}

            def once(words, environment=environment):
                shutil.rmtree(fetched, ignore_errors=True)
                for name in server.listing("sent"):
                    server.client.delete_object(Bucket=minio.BUCKET, Key=f"sent/{name}")
                return timed(words, environment)

            for way, commands in ways.items():
                rounds = [[once(words) for words in commands] for _ in range(options.rounds)]
                (seconds, memory), (copy, _) = map(min, zip(*rounds, strict=True))
                print(f"{way}, {delay:.0f} ms: {seconds:.1f} s and {memory:.0f} MiB; s5cmd {copy:.1f} s", flush=True)
        proxy.shutdown()


if __name__ == "__main__":
    main()
