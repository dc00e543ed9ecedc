"""Planning DeepSeek-V3 at its real shape: 671B parameters and an MTP layer, 1.4 TB, in sparse files.

python -m benchmarks.plan_671b [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import meter, synthetic_megatron
from benchmarks.moe import CKPTJOBS, TO_HF

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        root = Path(folder)
        chunks = synthetic_megatron.write(DEEPSEEK_V3, root, sparse=True, tp=2)
        size = sum(path.stat().st_size for path in root.glob("in/*/*.distcp"))
        print(f"{size / 1e12:.2f} TB in {chunks} chunks")
        degrees = ["--output-dir", "out", "--target-pp", "8", "--target-ep", "32"]
        for name, command in {
            "megatron-to-hf": TO_HF,
            "megatron-reshard": [*CKPTJOBS, "megatron-reshard", "--input-dir", "in", "--format", "legacy", *degrees],
            "hf-to-megatron": [*CKPTJOBS, "hf-to-megatron", "--input-dir", "origin", *degrees],
        }.items():
            seconds, mib = meter.timed([*command, "--dry-run"], root)
            print(f"planning {name:20} {seconds:6.1f} s   {mib:5.0f} MiB", flush=True)
