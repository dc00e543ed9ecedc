"""What all tests share: the user's door, comparing bits, and running a function on several ranks."""

import contextlib
import hashlib
import io
import multiprocessing.connection
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from ckptjobs.cli import main
from ckptjobs.jobs import JOBS, module_name


@dataclass
class Result:
    status: int
    out: str
    err: str


def words(command, *args, **flags):
    """A command line. `True` is a bare flag, `False` and `None` leave it out, and a list repeats it."""
    line = [command, *map(str, args)]
    for name, value in flags.items():
        for one in value if isinstance(value, list) else [value]:
            if one is not False and one is not None:
                line += ["--" + name.replace("_", "-"), *([] if one is True else [str(one)])]
    return line


def cli(command, *args, **flags):
    """Run `ckptjobs` in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(words(command, *args, **flags))
    return Result(status, out.getvalue(), err.getvalue())


def ok(command, *args, **flags):
    result = cli(command, *args, **flags)
    assert result.status == 0, result.err
    return result


def assert_refused(result, *mentions):
    assert result.status == 2, result
    for word in mentions:
        assert str(word) in result.err, result.err


def bits(tensor):
    return tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(got, want, name=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    assert torch.equal(bits(got), bits(want)), name


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    for name in want:
        assert_same_bits(got[name], want[name], name)


def hf_weights(folder):
    return {name: t for file in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(file).items()}


def snapshot(folder, skip=()):
    """Each file's digest, by its path in the folder."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file() and path.name not in skip)
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def swap(one, other):
    """Give two files or folders each other's names."""
    spare = one.rename(one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def randomized(model, seed=0):
    """Give every parameter and saved buffer its own values, norms and biases too."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            around_one = tensor.ndim == 1 and "norm" in name.lower() and name.endswith("weight")
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.15 + around_one)
    return model.eval()


def tiny_model(model_type="llama", seed=0, dtype=torch.bfloat16, auto="AutoModelForCausalLM", **overrides):
    """A transformers model in which no two sizes are equal."""
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 44, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 10, "num_hidden_layers": 3, "vocab_size": 101, "tie_word_embeddings": False}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    return randomized(getattr(transformers, auto).from_config(config), seed).to(dtype)


def save_dcp(state, folder, **writer):
    """torch's own writer, in this process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **writer))
    return folder


def _take_a_gpu(rank):
    """NCCL lets ranks share a GPU only if it takes them for different hosts. They then talk over the loopback."""
    os.environ.update(NCCL_HOSTID=str(rank), NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def _rank(function, args, rank, ranks, scratch, backend):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    if backend == "nccl":
        _take_a_gpu(rank)
    dist.init_process_group(backend, init_method=(scratch / "meet").as_uri(), rank=rank, world_size=ranks)
    torch.save(function(*args), scratch / f"{rank}.pt")
    dist.barrier()
    os._exit(0)


def process_context():
    """Children are forked from a server, so that imports are paid once and no thread of ours is forked."""
    context = multiprocessing.get_context("forkserver")
    slow = ["torch._dynamo", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]
    context.set_forkserver_preload([*slow, "ckptjobs.hf.modeling.architecture", *map(module_name, JOBS), __name__])
    return context


def on_ranks(ranks, function, *args, seconds=600, backend="gloo"):
    """Call a module-level function on each of several ranks, and give what each returned."""
    context = process_context()
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            context.Process(target=_rank, args=(function, args, n, ranks, Path(folder), backend)) for n in range(ranks)
        ]
        for job in jobs:
            job.start()
        try:
            waiting = {job.sentinel: job for job in jobs}
            while waiting:
                ready = multiprocessing.connection.wait(waiting, seconds)
                assert ready, "the ranks hang"
                for job in map(waiting.pop, ready):
                    job.join()
                    assert job.exitcode == 0, "a rank failed"
        finally:
            for job in jobs:
                job.kill()
        return [torch.load(Path(folder) / f"{n}.pt", weights_only=False) for n in range(ranks)]
