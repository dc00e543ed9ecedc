"""The perplexity of a pretrained model in each scheme, as transformers loads it.

    python -m benchmarks.perplexity [MODEL] [--tokens 2048]

The text is the start of the licence in this repository.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import ckptjobs
from ckptjobs.models.quantization.registry import SCHEMES

WINDOW = 512
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())


def perplexity(folder, count):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids[:, :count]
    with torch.no_grad():
        losses = [model(part, labels=part).loss * (part.numel() - 1) for part in tokens.split(WINDOW, 1)]
    return (sum(losses) / (tokens.numel() - len(losses))).exp().item()


def download(name):
    return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    chosen = parser.parse_args()
    folder = download(chosen.model)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        for scheme in [None, *SCHEMES]:
            options = {"input_dir": folder, "output_dir": out, "dtype": "bfloat16", "quantize": scheme, "force": True}
            try:
                receipt = ckptjobs.convert("convert", **options)
            except ckptjobs.Refusal as refusal:
                print(f"{scheme:12} refused: {refusal.cause:.70}")
                continue
            size = sum(file["size"] for name, file in receipt["files"].items() if name.endswith(".safetensors"))
            error = receipt["details"].get("quantization", {}).get("relative_error", 0)
            figures = f"{size / 1e6:5.0f} MB   error {error:6.2%}   perplexity {perplexity(out, chosen.tokens):6.2f}"
            print(f"{scheme or 'bfloat16':12} {figures}", flush=True)


if __name__ == "__main__":
    main()
