"""One rank of a run in real megatron-core, with its own DDP and optimizers. It saves and loads as Megatron-LM does.

Transformer Engine needs a GPU. What stands in for it here is the order in which its modules list their parameters, its
Adam's bookkeeping, and its 16-bit remainders.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.adam import adam

from tests.trainers.megatron import on_cpu, trainer
from tests.trainers.megatron.writer import TRACKER

SAMPLES_A_STEP = 8
ADAM = {"lr": 4e-3, "adam_beta1": 0.8, "adam_beta2": 0.96, "adam_eps": 3e-8, "weight_decay": 0.07}
_DEGREES = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor", "virtual_pipeline_model")


class AdamWithStepInGroups(torch.optim.Optimizer):
    def __init__(self, params, adam_w_mode=True, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = group["params"]
            if not params:
                continue
            for param in params:
                if not self.state[param]:
                    self.state[param].update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
            taken = group.get("step", 0)
            moments = [[self.state[param][kind] for param in params] for kind in ("exp_avg", "exp_avg_sq")]
            settings = {key: group[key] for key in ("lr", "eps", "weight_decay")}
            settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
            steps = [torch.tensor(float(taken)) for _ in params]
            gradients = [param.grad for param in params]
            adam(params, gradients, *moments, [], steps, amsgrad=False, maximize=False, **settings, **_DECOUPLED)
            group["step"] = taken + 1


_DECOUPLED = {"decoupled_weight_decay": True}


@functools.cache
def patch():
    manager = on_cpu.patch()
    from megatron.core import optimizer

    type_of, full = torch.Tensor.type, torch.full

    def as_if_on_cuda(tensor, *args, **kwargs):
        result = type_of(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = as_if_on_cuda
    torch.full = lambda *args, device=None, **kwargs: full(*args, **kwargs)
    vars(optimizer).update(Adam=AdamWithStepInGroups, USING_PYTORCH_OPTIMIZER=False)
    vars(optimizer.distrib_optimizer).update(Adam=AdamWithStepInGroups, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True)
    return manager


def _move_norm(owner, norm_name, linear):
    norm = owner._modules.get(norm_name)
    own = {f"layer_norm_{name}": param for name, param in norm.named_parameters()} if norm else {}
    if own and linear is not None:
        linear._parameters = own | linear._parameters
        vars(owner)[norm_name] = owner._modules.pop(norm_name)


def _list_as_transformer_engine(model, grouped):
    from megatron.core.transformer import TransformerLayer

    for layer in [module for module in model.modules() if isinstance(module, TransformerLayer)]:
        attention = layer.self_attention
        _move_norm(layer, "input_layernorm", getattr(attention, "linear_qkv", None))
        _move_norm(layer, "pre_mlp_layernorm", getattr(layer.mlp, "linear_fc1", None))
        _move_norm(attention, "q_layernorm", getattr(attention, "linear_q_up_proj", None))
        _move_norm(attention, "kv_layernorm", getattr(attention, "linear_kv_up_proj", None))
        if grouped and hasattr(layer.mlp, "experts"):
            experts = layer.mlp.experts
            by_kind = [
                getattr(getattr(expert, linear), kind)
                for linear in ("linear_fc1", "linear_fc2")
                for kind in ("weight", "bias")
                for expert in experts.local_experts
            ]
            for name, param in experts.named_parameters():
                param.own_name = name
            experts._parameters.update((p.own_name.replace(".", "_"), p) for p in by_kind if p is not None)
            experts._save_to_state_dict = lambda *_, **__: None  # they are listed here, but saved by each expert


class Run:
    """`flags` are Megatron's arguments, as our jobs print them, and a checkpoint's `args` hold the same."""

    def __init__(self, flags):
        from megatron.core import distributed, optimizer, parallel_state
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
        from megatron.core.transformer.module import Float16Module

        self.flags = flags = {"use_distributed_optimizer": True, "transformer_impl": "local", **ADAM, **flags}
        self.iteration = 0
        degrees = {f"{name}_parallel_size": flags.get(f"{name}_parallel_size") for name in _DEGREES}
        if degrees != getattr(Run, "degrees", None):
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(**degrees)
            Run.degrees = degrees
        dtype = torch.bfloat16 if flags.get("bf16") else torch.float16 if flags.get("fp16") else torch.float32
        precision = {"params_dtype": dtype, "bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16}
        self.config = trainer._config(flags | {"moe_grouped_gemm": False, "hidden_dropout": 0, "attention_dropout": 0})
        vars(self.config).update(
            precision, pipeline_dtype=dtype, finalize_model_grads_func=distributed.finalize_model_grads
        )
        self.models = [self._model(turn) for turn in range(degrees["virtual_pipeline_model_parallel_size"] or 1)]

        buffers = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=precision["bf16"],
            use_distributed_optimizer=flags["use_distributed_optimizer"],
            overlap_grad_reduce=flags.get("overlap_grad_reduce", False),
            bucket_size=flags.get("ddp_bucket_size"),
        )
        self.chunks = [
            distributed.DistributedDataParallel(
                self.config, buffers, model if dtype is torch.float32 else Float16Module(self.config, model), turn > 0
            )
            for turn, model in enumerate(self.models)
        ]
        known = {field.name for field in dataclasses.fields(optimizer.AdamOptimizerConfig)}
        settings = {name: value for name, value in flags.items() if name in known} | precision
        settings |= {"clip_grad": 0.0, "initial_loss_scale": 1.0, "use_precision_aware_optimizer": False}
        settings["min_lr"] = flags["lr"] / 8
        self.optimizer = optimizer.get_megatron_optimizer(optimizer.AdamOptimizerConfig(**settings), self.chunks)
        decay = {"start_wd": flags["weight_decay"], "end_wd": flags["weight_decay"], "wd_incr_style": "constant"}
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            **{"init_lr": 0.0, "max_lr": flags["lr"], "min_lr": settings["min_lr"], "lr_warmup_steps": 0, **decay},
            lr_decay_steps=400,
            wd_incr_steps=400,
            lr_decay_style=flags.get("lr_decay_style", "linear"),
            use_checkpoint_opt_param_scheduler=not flags.get("override_opt_param_scheduler"),
            override_opt_param_scheduler=bool(flags.get("override_opt_param_scheduler")),
        )

    def _model(self, turn):
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        from tests.trainers.megatron import plugins

        flags, config = self.flags, self.config
        stage = {"vp_stage": turn if config.virtual_pipeline_model_parallel_size else None}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization=config.normalization, **stage)
        for layer in spec.layer_specs if config.multi_latent_attention else ():
            layer.submodules.self_attention.submodules.core_attention = plugins.LatentCore
        model = GPTModel(
            config,
            spec,
            flags["padded_vocab_size"],
            flags["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(False, **stage),
            post_process=parallel_state.is_pipeline_last_stage(False, **stage),
            share_embeddings_and_output_weights=not flags.get("untie_embeddings_and_output_weights"),
            position_embedding_type=flags["position_embedding_type"],
            rotary_base=flags.get("rotary_base"),
            mtp_block_spec=config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False),
            **stage,
        )
        if flags["transformer_impl"] == "transformer_engine":
            _list_as_transformer_engine(model, flags.get("moe_grouped_gemm"))
        return model.eval()

    def _state(self, content=None, **loading):
        """Whole on each rank without `content`, and else sharded. With an empty one, the weights alone."""
        from megatron.core import parallel_state

        keys = ["model"] if len(self.models) == 1 else [f"model{turn}" for turn in range(len(self.models))]
        if content is None:
            state = {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, self.models, strict=True)}
            return state | {"optimizer": self.optimizer.state_dict()}
        metadata = content | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {key: model.sharded_state_dict(metadata=metadata) for key, model in zip(keys, self.models, strict=True)}
        if content:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, metadata=metadata, **loading)
        return state

    def load(self, root, with_optimizer=True):
        from megatron.core import dist_checkpointing

        tracked = (Path(root) / TRACKER).read_text()
        folder = str(Path(root) / (tracked if tracked == "release" else f"iter_{int(tracked):07d}"))
        content = dist_checkpointing.load_content_metadata(folder) if with_optimizer else {}
        state = dist_checkpointing.load(self._state(content, is_loading=True), folder)
        for turn, model in enumerate(self.models):
            missing = model.load_state_dict(state.get("model") or state[f"model{turn}"], strict=False).missing_keys
            assert all("local_experts_" in name for name in missing), missing
        self.iteration = state["iteration"]
        if with_optimizer:
            assert not state["args"].no_save_optim
            self.optimizer.load_state_dict(state["optimizer"])
            self.scheduler.load_state_dict(state["opt_param_scheduler"])
        else:
            self.optimizer.reload_model_params()
        return self

    def save(self, root, form):
        """`form` is one of the distributed optimizer's, `torch_dist` without that, or `legacy`."""
        from megatron.core import dist_checkpointing, parallel_state

        args = self.flags | {"consumed_train_samples": self.iteration * SAMPLES_A_STEP}
        common = {"args": argparse.Namespace(**args), "iteration": self.iteration, "checkpoint_version": 3.0}
        common["opt_param_scheduler"] = self.scheduler.state_dict()
        folder = root / f"iter_{self.iteration:07d}"
        folder.mkdir(parents=True, exist_ok=True)
        if self.flags.get("use_precision_aware_optimizer"):
            self._save_remainders()
        if form == "legacy":
            path = on_cpu.rank_file(folder)
            if parallel_state.get_expert_data_parallel_rank() == 0:
                path.parent.mkdir(exist_ok=True)
                torch.save(common | self._state(), path)
            dist.barrier()
            if self.flags["use_distributed_optimizer"]:
                self.optimizer.save_parameter_state(path.with_name("distrib_optim.pt"))
        else:
            content = {"chained_optim_avoid_prefix": True}
            if form != "torch_dist":
                content["distrib_optim_sharding_type"] = form
            dist.barrier()
            dist_checkpointing.save(common | self._state(content), str(folder), content_metadata=content)
        if dist.get_rank() == 0:
            (root / TRACKER).write_text(str(self.iteration))
        dist.barrier()

    def _save_remainders(self):
        def with_remainders(link, plain, param):
            tensors, span = plain(param), link._get_model_param_range_map(param)["param"]
            weight = param.detach().flatten()[span.start : span.end].float()
            return tensors | {"param": (tensors["param"].view(torch.int32) - weight.view(torch.int32)).short()}

        for link in self.optimizer.chained_optimizers:
            plain = link._get_main_param_and_optimizer_states
            link._get_main_param_and_optimizer_states = functools.partial(with_remainders, link, plain)

    def _step(self):
        assert self.optimizer.step()[0]
        self.scheduler.step(SAMPLES_A_STEP)
        self.iteration += 1

    def step_towards_zero(self):
        """Each weight is its own gradient, so any other holder of the model can take the same step."""
        for model in self.models:
            for param in model.parameters():
                param.main_grad.copy_(param.detach())
        self._step()

    def train(self, batches):
        """Gives each step's loss."""
        from megatron.core import parallel_state
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def forward(rows, model):
            row = next(rows)
            length = row.shape[1] - 1
            future = torch.ones(1, 1, length, length).triu(1).bool()
            losses = model(row[:, :-1], torch.arange(length)[None], future, labels=row[:, 1:].contiguous())
            return losses, lambda losses: (losses.mean(), losses.mean().detach())

        history = []
        for batch in batches:
            mine = batch.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
            self.chunks[0].zero_grad_buffer()
            self.optimizer.zero_grad()
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter([mine]),
                model=self.chunks,
                num_microbatches=1,
                seq_length=batch.shape[1] - 1,
                micro_batch_size=len(mine),
            )
            self._step()
            dist.all_reduce(totals := torch.tensor([sum(losses), len(losses)], dtype=torch.float32))
            history.append(float(totals[0] / totals[1]))
        return history

    def held(self):
        """What this rank's optimizer holds for each parameter, or for its part of one."""
        found = {}
        for link in self.optimizer.chained_optimizers:
            for turn, model in enumerate(self.models):
                for name, param in model.named_parameters():
                    if param in link.model_param_group_index_map:
                        number, place = link.model_param_group_index_map[param]
                        group = link.optimizer.param_groups[number]
                        master = group["params"][place]
                        tensors = {"master": master.detach(), **link.optimizer.state[master]}
                        settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "step")}
                        found[turn, name] = {kind: tensor.clone() for kind, tensor in tensors.items()}, settings
        return found
