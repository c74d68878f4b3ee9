"""One LoRA training step through rm.Trainer, beside transformers + PEFT flat and with a 4-D tree mask.

A step is forward, backward and AdamW. All three start from the same adapter and take turns, so they see the same
machine and must report the same loss at every step.
"""

import argparse
import json
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

import rankmesh as rm

ADAM = rm.Adam(lr=1e-4, eps=1e-3)  # a large eps keeps rounding errors in tiny gradients from growing
LOSS_TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
Step = Callable[[], float]


def flat_loss(model: PeftModel, prompt: torch.Tensor, completions: torch.Tensor) -> torch.Tensor:
    """A row for each completion, and logits only where they are scored."""
    tokens = torch.cat([prompt.expand(len(completions), -1), completions], dim=1)
    scored = torch.arange(len(prompt) - 1, tokens.shape[1] - 1, device=tokens.device)
    logits = model(input_ids=tokens, logits_to_keep=scored, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), completions.flatten(), reduction="sum")


def masked_loss(model: PeftModel, prompt: torch.Tensor, completions: torch.Tensor) -> torch.Tensor:
    """One row with the prompt once, under a mask that hides the completions from each other."""
    (count, length), start, device = completions.shape, len(prompt), prompt.device
    tokens = torch.cat([prompt, completions.flatten()])
    index = torch.arange(len(tokens), device=device)
    branch = torch.where(index < start, -1, (index - start) // length)
    positions = torch.where(index < start, index, start + (index - start) % length)
    visible = (index[None] <= index[:, None]) & ((branch[None] == -1) | (branch[None] == branch[:, None]))
    scored = index[start:].view(count, length) - 1
    scored[:, 0] = start - 1
    inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": visible[None, None]}
    logits = model(**inputs, logits_to_keep=scored.flatten(), use_cache=False).logits
    return F.cross_entropy(logits[0].float(), completions.flatten(), reduction="sum")


def peer_step(model: PeftModel, loss_of: Callable[..., torch.Tensor], *batch: torch.Tensor) -> Step:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, ADAM.lr, ADAM.betas, ADAM.eps, ADAM.weight_decay)

    def step() -> float:
        loss = loss_of(model, *batch) / batch[1].numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def our_step(slot: rm.Slot, prompt: torch.Tensor, completions: torch.Tensor) -> Step:
    def step() -> float:
        result = slot.forward_backward([rm.Sample.from_completion(prompt, tokens) for tokens in completions])
        slot.optim_step(ADAM, grad_scale=1 / completions.numel()).result()
        return result.result().loss / completions.numel()

    return step


def measure(options: argparse.Namespace, device: str, dtype: str, adapter: str) -> dict[str, dict[str, list[float]]]:
    def base() -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, dtype))

    torch.manual_seed(0)
    start = get_peft_model(base(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in start.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    start.save_pretrained(adapter)
    prompt_length, count, length = map(int, options.case.split("x"))
    tokens = torch.from_numpy(
        np.random.default_rng(0).integers(start.config.vocab_size, size=prompt_length + count * length)
    )
    batch = tokens[:prompt_length].to(device), tokens[prompt_length:].view(count, length).to(device)
    del start

    with rm.Trainer(options.model, topology=rm.Topology(), dtype=dtype) as trainer:
        steps = {"rankmesh": our_step(trainer.load(adapter), *batch)}
        for name in options.peers:
            model = PeftModel.from_pretrained(base(), adapter, is_trainable=True).to(device)
            steps[name] = peer_step(model, {"flat": flat_loss, "mask": masked_loss}[name], *batch)
        runs: dict[str, dict[str, list[float]]] = {name: {"seconds": [], "losses": []} for name in steps}
        for _ in range(options.repeats + 1):
            for name, step in steps.items():
                started = time.perf_counter()
                runs[name]["losses"].append(step())
                runs[name]["seconds"].append(time.perf_counter() - started)
    for run in runs.values():
        del run["seconds"][0]  # the warm-up
    return runs


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--case", default="512x8x64", help="prompt x completions x length (default: %(default)s)")
    parser.add_argument("--peers", nargs="*", choices=["flat", "mask"], default=["flat", "mask"])
    parser.add_argument("--repeats", type=int, default=4, help="timed steps of each, after one to warm up")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    with tempfile.TemporaryDirectory() as adapter:
        runs = measure(options, device, dtype, adapter)

    ours = runs["rankmesh"]
    error = max(np.abs(np.divide(run["losses"], ours["losses"]) - 1).max() for run in runs.values())
    hardware = torch.cuda.get_device_name() if device == "cuda" else processor()
    if options.json:
        print(json.dumps({"case": options.case, "hardware": hardware, "loss_error": error, "runs": runs}))
    else:
        prompt, count, length = map(int, options.case.split("x"))
        print(f"{options.model}, LoRA rank 16, {dtype}, on {hardware}")
        print(f"{options.case}: {count * (prompt + length):,} tokens flat, {prompt + count * length:,} shared\n")
        print(f"{'':10}{'best s':>9}{'median s':>10}{'best / ours':>13}{'last loss':>12}")
        for name, run in runs.items():
            best, median = min(run["seconds"]), statistics.median(run["seconds"])
            print(f"{name:10}{best:9.2f}{median:10.2f}{best / min(ours['seconds']):13.2f}{run['losses'][-1]:12.5f}")
        print(f"\nThe losses of all {options.repeats + 1} steps agree within {error:.1e}.")
    if not error <= LOSS_TOLERANCE[dtype]:
        print("That is too far apart, so the times mean nothing.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
