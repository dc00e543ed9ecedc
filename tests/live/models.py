"""A small model with its optimizer, as a trainer hands them to DCP."""

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def device():
    return "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"


class Net(nn.Module):
    def __init__(self, seed, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up, self.down = nn.Embedding(23, 10), nn.Linear(10, 14), nn.Linear(14, 10)
        self.gate, self.head = nn.Linear(10, 1), nn.Linear(10, 23, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(2**60 + seed))
        self.register_buffer("columns", torch.randn(3, 5).t())
        self.register_buffer("table", torch.ones(3), persistent=False)

    def forward(self):
        x = self.embed(torch.arange(23, device=self.count.device))
        return self.head(self.down(self.up(x).tanh()) * self.gate(x))


def spread(model, layout, ranks=4):
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device(), (ranks,)))
    elif layout != "plain":
        mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "fsdp over tp":
            parallelize_module(model, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(model, mesh=mesh if layout == "hsdp" else mesh["outer"])
    elif not model.count.is_meta:
        model.to(device())
    return model


class ModelState:
    def __init__(self, model, copies=False):
        self.model, self.copies = model, copies

    def state_dict(self):
        return {name: t.clone() if self.copies else t for name, t in states.get_model_state_dict(self.model).items()}

    def load_state_dict(self, state):
        states.set_model_state_dict(self.model, state)


class OptimizerState:
    def __init__(self, model, seed):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * seed, betas=(0.9 - 0.1 * seed, 0.99))

    def state_dict(self):
        return states.get_optimizer_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state):
        states.set_optimizer_state_dict(self.model, self.optimizer, state)

    def step(self):
        self.model().square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def whole(tree):
    """A copy in which torch has gathered each tensor."""
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    if isinstance(tree, torch.Tensor):
        return (tree.full_tensor() if isinstance(tree, DTensor) else tree).detach().clone()
    return tree
