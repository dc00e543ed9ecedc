"""What a conversion asks of a slow file system: how many requests, for how many bytes, and how many at once."""

import math
import os
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from ckptjobs.engine import copier, output_files
from ckptjobs.engine.plan import File, alone
from ckptjobs.formats import dcp, dcp_writer, safetensors_file, torch_file
from ckptjobs.models.quantization import glm
from ckptjobs.models.quantization.encoder import encoders
from ckptjobs.models.quantization.registry import SCHEMES
from ckptjobs.storage import streams
from ckptjobs.storage.sources import SourceFile, watching
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.lazy import Held
from ckptjobs.tensors.reader import REQUEST
from tests.formats.test_torch_file import Folder
from tests.helpers import assert_same_tensors, hf_weights, ok, save_dcp, tiny_model

LATENCY = 0.01


class Requests:
    """Makes each call of one kind wait, as a network file system does, and counts them."""

    def __init__(self, monkeypatch, name):
        self.count = self.most_at_once = self._under_way = 0
        self.bytes = Counter()
        self._lock, self._call = threading.Lock(), getattr(os, name)
        monkeypatch.setattr(os, name, self._counted)

    def _counted(self, descriptor, *args):
        with self._lock:
            self.count += 1
            self._under_way += 1
            self.most_at_once = max(self.most_at_once, self._under_way)
        time.sleep(LATENCY)
        moved = self._call(descriptor, *args)
        with self._lock:
            self._under_way -= 1
            self.bytes[Path(os.readlink(f"/proc/self/fd/{descriptor}"))] += moved
        return moved

    def passes_over(self, folder):
        """How many times the folder's bytes were moved."""
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        return sum(count for path, count in self.bytes.items() if path.is_relative_to(folder)) / size


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).bfloat16()


def write(files, folder, workers=8):
    folder.mkdir(exist_ok=True)
    copier.write(alone(files), Folder(folder), workers, lambda count: None)


def export(tensors, folder, workers=8):
    write([safetensors_file.file("model.safetensors", tensors)], folder, workers)
    return hf_weights(folder)


@pytest.mark.parametrize("axis", [0, 1])
def test_each_small_chunk_is_one_request_whatever_the_axis(tmp_path, monkeypatch, axis):
    want, ranks = {"w": noise(2048, 4096)}, 32

    def cut(name, tensor):
        shape = [size // ranks if along == axis else size for along, size in enumerate(tensor.shape)]
        return [
            (tuple(rank * shape[axis] * (along == axis) for along in (0, 1)), tuple(shape)) for rank in range(ranks)
        ]

    held = {"w": Held(want["w"].view(torch.int16).numpy(), dtypes.BFLOAT16)}
    write(dcp_writer.files(held, cut=cut, ranks=ranks), tmp_path / "in")
    tensors, reads = dcp.Contents(tmp_path / "in"), Requests(monkeypatch, "preadv")
    assert_same_tensors(export(tensors, tmp_path / "out"), want)
    assert reads.count == ranks
    assert reads.passes_over(tmp_path / "in") < 1.01
    assert reads.most_at_once > 8


def test_neighbouring_chunks_are_read_together(tmp_path, monkeypatch):
    want = {f"experts.{number:03}": noise(64 + number % 2, 512) for number in range(256)}
    tensors, reads = dcp.Contents(save_dcp(want, tmp_path / "in")), Requests(monkeypatch, "preadv")
    assert_same_tensors(export(tensors, tmp_path / "out"), want)
    assert reads.count <= 2 * sum(tensor.nbytes for tensor in want.values()) // REQUEST
    assert reads.passes_over(tmp_path / "in") <= 1


def test_the_headers_of_a_torch_file_cost_a_few_requests_however_many_tensors_it_has(tmp_path, monkeypatch):
    want = {f"w{number}": noise(1 + number, 64) for number in range(500)}
    torch.save(want, tmp_path / "rank.pt")
    reads = Requests(monkeypatch, "preadv")
    tensors = torch_file.read(tmp_path / "rank.pt").tree
    assert reads.count <= 8
    assert_same_tensors(export(tensors, tmp_path / "out"), want)


def test_one_large_file_is_many_streams_both_ways_with_one_worker_too(tmp_path, monkeypatch):
    want = {"w": noise(4096, 4096)}
    (tmp_path / "in").mkdir()
    save_file(want, tmp_path / "in" / "one.safetensors")
    tensors = safetensors_file.read(tmp_path / "in" / "one.safetensors").tensors
    reads, writes = Requests(monkeypatch, "preadv"), Requests(monkeypatch, "pwrite")
    monkeypatch.setattr(output_files, "_is_on_local_disk", lambda descriptor: False)
    assert_same_tensors(export(tensors, tmp_path / "out", workers=1), want)
    assert reads.count == want["w"].nbytes // REQUEST
    assert min(reads.most_at_once, writes.most_at_once) >= 3


@pytest.mark.parametrize("workers", [5, 8])
def test_slow_writes_of_bytes_that_are_at_hand_use_every_worker_and_no_more(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(streams, "_BUSY", math.inf)  # torch's threads may still be spinning
    monkeypatch.setattr(output_files, "_is_on_local_disk", lambda descriptor: False)
    monkeypatch.setattr(copier, "BLOCK", 16 << 10)
    want, writes = {"w": noise(1024, 2048)}, Requests(monkeypatch, "pwrite")
    held = {"w": Held(want["w"].view(torch.int16).numpy(), dtypes.BFLOAT16)}
    assert_same_tensors(export(held, tmp_path, workers), want)
    assert writes.most_at_once == workers


def test_a_transposed_matrix_of_many_blocks_is_read_once(tmp_path, monkeypatch):
    weight = noise(2048, 6144)
    (tmp_path / "in").mkdir()
    save_file({"w": weight}, tmp_path / "in" / "one.safetensors")
    stored = safetensors_file.read(tmp_path / "in" / "one.safetensors").tensors["w"]
    reads = Requests(monkeypatch, "preadv")
    assert_same_tensors(export({"w": stored.permute(1, 0)}, tmp_path / "out"), {"w": weight.T})
    assert reads.passes_over(tmp_path / "in") <= 1


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize(("scheme", "passes"), [("fp8", 1), ("w4a16", 1), ("mxfp4a16", 1), ("nvfp4a16", 2)])
def test_weights_are_read_once_for_their_codes_and_scales(tmp_path, monkeypatch, scheme, passes, workers):
    (tmp_path / "in").mkdir()
    save_file({"a": noise(4096, 2944), "b": noise(1000, 3072)}, tmp_path / "in" / "one.safetensors")
    tensors = {}
    for name, weight in safetensors_file.read(tmp_path / "in" / "one.safetensors").tensors.items():
        tensors |= encoders({name: weight}, SCHEMES[scheme])[name].tensors
    reads = Requests(monkeypatch, "preadv")
    assert export(tensors, tmp_path / "out", workers).keys() == tensors.keys()
    assert passes - 0.01 < reads.passes_over(tmp_path / "in") <= passes


def test_weights_are_read_once_for_their_int8_steps_and_scales(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    save_file({"weight": noise(4096, 2048).half()}, tmp_path / "in" / "weights")
    weight = safetensors_file.read(tmp_path / "in" / "weights").tensors["weight"]
    reads = Requests(monkeypatch, "preadv")
    write([File("steps and scales", glm.quantized(weight, 8, "weight"))], tmp_path / "out", workers=1)
    assert reads.passes_over(tmp_path / "in") < 1.01


def test_ranks_are_split_and_joined_in_one_pass_each(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = tiny_model(**sizes, head_dim=64, num_hidden_layers=2, vocab_size=1024)
    model.save_pretrained(tmp_path / "hf")
    reads = Requests(monkeypatch, "preadv")
    ok("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "ranks", format="legacy", target_tp=8)
    assert reads.passes_over(tmp_path / "hf") < 1.01
    ok("convert", tmp_path / "ranks", tmp_path / "out", origin_hf_dir=tmp_path / "hf", max_shard_size="7MB")
    assert reads.passes_over(tmp_path / "ranks") < 1.03
    assert_same_tensors(hf_weights(tmp_path / "out"), model.state_dict())


def test_small_chunks_that_ranks_share_are_read_together_and_once(tmp_path, monkeypatch):
    want = {f"experts.{number:03}": noise(64 + number % 2, 512) for number in range(256)}
    tensors = dcp.Contents(save_dcp(want, tmp_path / "in"))
    halves = [{name: tensor.chunk(2, 1)[rank] for name, tensor in tensors.items()} for rank in range(2)]
    ranks = [torch_file.file(f"{rank}.pt", half) for rank, half in enumerate(halves)]
    reads = Requests(monkeypatch, "preadv")
    copier.write([ranks], Folder(tmp_path), 8, lambda count: None)
    for rank in range(2):
        assert_same_tensors(torch.load(tmp_path / f"{rank}.pt"), {n: t.chunk(2, 1)[rank] for n, t in want.items()})
    assert reads.count <= 2 * sum(tensor.nbytes for tensor in want.values()) // REQUEST
    assert reads.passes_over(tmp_path / "in") <= 1


def test_a_folder_that_is_its_own_origin_has_its_header_read_once(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "hf")
    weights = tmp_path / "hf" / "model.safetensors"
    reads = Requests(monkeypatch, "preadv")
    ok("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "out", dry_run=True)
    assert reads.bytes[weights] == 8 + int.from_bytes(weights.read_bytes()[:8], "little")


@pytest.mark.parametrize(("cores_in_use", "is_slow"), [(0, True), (streams.CORES + 1, False)])
def test_a_wait_while_other_threads_work_is_not_blamed_on_the_file_system(monkeypatch, cores_in_use, is_slow):
    waits = []
    clocks = SimpleNamespace(
        perf_counter=lambda: float(sum(waits)), thread_time=float, process_time=lambda: sum(waits) * cores_in_use
    )
    monkeypatch.setattr(streams, "time", clocks)
    calls = streams.Streams()
    for _ in range(10):
        calls.map(waits.append, [LATENCY])
    assert calls.slow is is_slow


def test_quick_calls_stop_asking_for_processor_time_and_a_turn_to_slow_ones_is_still_noticed(monkeypatch):
    waits, asked = [], []
    clocks = SimpleNamespace(
        perf_counter=lambda: float(sum(waits)), thread_time=lambda: asked.append(1) or 0.0, process_time=float
    )
    monkeypatch.setattr(streams, "time", clocks)
    calls = streams.Streams()
    calls.map(waits.append, [0] * 1000)
    assert len(asked) < 20 and not calls.slow
    calls.map(waits.append, [LATENCY] * 4)
    assert calls.slow


def test_calls_that_wait_overlap_and_their_files_are_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_BUSY", math.inf)  # torch's threads may still be spinning
    paths = [tmp_path / str(number) for number in range(9)]
    write([File(path.name, [b"x"]) for path in paths], tmp_path)
    all_but_the_first = threading.Barrier(8, timeout=30)

    def slowly(path):
        time.sleep(LATENCY) if path == paths[0] else all_but_the_first.wait()
        return SourceFile(path).path

    with watching() as files:
        assert streams.overlapped(slowly, paths) == paths
    assert sorted(file.path for file in files) == paths


def test_of_overlapped_calls_the_first_that_fails_is_reported():
    def slowly(number):
        time.sleep(LATENCY * (5 if number == 2 else 1))
        if number >= 2:
            raise ValueError(number)

    with pytest.raises(ValueError, match="2"):
        streams.overlapped(slowly, range(9))
