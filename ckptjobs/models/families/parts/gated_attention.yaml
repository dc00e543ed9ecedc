# A gate on each head's output. Hugging Face has a projection for it, and Megatron has its rows after the queries'.
extends: parts/attention
settings:
  attention_output_gate: true
modules:
  attention:
    rules:
      linear_qkv.weight:
        hf: "{q,gate,k,v}_proj.weight"
        shape: [{q: heads * head, gate: heads * head, k: groups * head, v: groups * head}, hidden_size]
