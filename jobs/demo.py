"""The two ends of `make demo`: `train` a tiny Llama to count, under FSDP2 on two CPU ranks, and `load` the result."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ROOT = Path(__file__).resolve().parent.parent / "demo-run"
RANKS, WORDS, STEPS, SAVE_EVERY = 2, 50, 30, 10
transformers.logging.disable_progress_bar()


def train(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(ROOT / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    model, mesh = transformers.LlamaForCausalLM.from_pretrained(ROOT / "origin"), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(rank)
    for step in range(1, STEPS + 1):
        tokens = (torch.randint(WORDS, (8, 1)) + torch.arange(12)) % WORDS
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=ROOT / "checkpoints" / f"iter_{step:07d}")
            if rank == 0:
                (ROOT / "checkpoints" / "latest_checkpointed_iteration.txt").write_text(str(step))
                print(f"step {step}: loss {loss.item():.2f}, saved", flush=True)
    dist.destroy_process_group()


def start():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(ROOT / "origin")
    torch.multiprocessing.spawn(train, nprocs=RANKS)


def load():
    for folder in (ROOT / "origin", ROOT / "hf" / str(STEPS)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        counted = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=7, do_sample=False)
        print(f"{folder.relative_to(ROOT.parent)} counts {counted[0].tolist()}")


if __name__ == "__main__":
    {"train": start, "load": load}[sys.argv[1]]()
