"""A ZeRO-3 save laid out with plain torch, for more ranks than can run here.

`benchmarks/zero.py` shows that DeepSpeed's own script reads it.
"""

import torch


def _piece(tensor, rank, ranks):
    length = -(-tensor.numel() // ranks)
    piece = tensor.flatten()[rank * length : (rank + 1) * length].float()
    return torch.nn.functional.pad(piece, (0, length - len(piece)))


def save_stage_3(weights, run, ranks):
    (tag := run / "global_step1").mkdir(parents=True)
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights},
        "param_shapes": [{name: tensor.shape for name, tensor in weights.items()}],
        "buffer_names": [],
        "shared_params": {},
        "global_steps": 1,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": 3}},
        "ds_version": "0.20.3",
    }
    for rank in range(ranks):
        masters = torch.cat([_piece(tensor, rank, ranks) for tensor in weights.values()])
        state = {"step": 1, "exp_avg": masters * 0.5, "exp_avg_sq": masters.square()}
        adam = {"state": {0: state}, "param_groups": [{"lr": 0.01, "params": [0]}]}
        zero = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [masters], "optimizer_state_dict": adam}
        torch.save(model, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": zero}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (run / "latest").write_text(tag.name)
    return run
