"""Memory does not grow with the model."""

import json
import resource
import shutil
import subprocess
import sys
from math import prod

import torch
import transformers
from safetensors import safe_open

from tests.helpers import words

LIMIT = 256 << 20
PLACES = 64


def write_sparse(folder, shapes):
    """A safetensors file of zeros, as holes, in which each tensor has a few numbers of its own. Gives those."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [end, end + 4 * prod(shape)]}
        end += 4 * prod(shape)
    text = json.dumps(header).encode()
    generator, marks = torch.Generator().manual_seed(0), {}
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, shape in shapes.items():
            places = torch.randint(prod(shape), (PLACES,), generator=generator).unique()
            marks[name] = places, torch.randn(len(places), generator=generator)
            for place, value in zip(*marks[name], strict=True):
                file.seek(8 + len(text) + header[name]["data_offsets"][0] + 4 * int(place))
                file.write(value.numpy().tobytes())
    return marks


def convert_under_the_limit(line):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT))

    subprocess.run([sys.executable, "-m", "ckptjobs", *line, "--workers", "4"], check=True, preexec_fn=cap)


def test_a_checkpoint_many_times_the_memory_limit_is_converted_under_it(tmp_path, request, monkeypatch):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's buffer counts against the limit
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=6144, num_attention_heads=16, num_hidden_layers=2, vocab_size=131_072
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path / "hf")
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    marks = write_sparse(tmp_path / "hf", shapes)
    assert (tmp_path / "hf/model.safetensors").stat().st_size > 9 * LIMIT
    assert 4 * max(map(prod, shapes.values())) >= 4 * LIMIT

    split = {"format": "legacy", "target_tp": 2}
    convert_under_the_limit(words("hf-to-megatron", input_dir=tmp_path / "hf", output_dir=tmp_path / "ranks", **split))
    cast = {"hf_checkpoint": tmp_path / "hf", "dtype": "bfloat16"}
    convert_under_the_limit(words("megatron-to-hf", load=tmp_path / "ranks", output_dir=tmp_path / "out", **cast))

    with safe_open(tmp_path / "out/model.safetensors", "pt") as written:
        for name, (places, values) in marks.items():
            tensor = written.get_tensor(name).flatten()
            assert torch.equal(tensor[places], values.bfloat16()), name
            assert tensor.count_nonzero() == len(places), name
