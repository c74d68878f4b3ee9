"""Is a step as long as the slower of rollouts and training, or as their sum? Exits with 1 if it is 10% over the slower.

One step's rollouts run at a time, and wait for a slow environment. At staleness 0 the stages take turns, which times
each alone. Then they overlap. The model is tiny, and its loss waits, as a controller does for its GPUs.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from statistics import fmean

from transformers import AutoConfig, AutoModelForCausalLM

import rankmesh as rm

GROUPS, SIZE, WARM_UP = 4, 4, 3


def measure(trainer, out, steps, staleness, environment_seconds, device_seconds):
    async def rollout(policy, scenario):
        completions = await policy.sample([*range(10, 40), scenario], n=SIZE, max_tokens=4)
        await asyncio.sleep(environment_seconds)
        return [rm.Trajectory([one], reward=place) for place, one in enumerate(completions)]

    def loss(sample, output):
        time.sleep(device_seconds / (GROUPS * SIZE))
        return -(output.logprobs * sample.advantages).sum()

    slot = trainer.lora("policy")
    options = {"groups_per_step": GROUPS, "max_rollouts": GROUPS, "max_staleness": staleness, "loss": loss}
    history = rm.PipelineTrainer(
        slot, rollout, range(50, 90), out=out, steps=steps + WARM_UP, quiet=True, **options
    ).run()
    slot.close()
    return {
        key: fmean(row[key] for row in history[WARM_UP:]) for key in ("seconds", "train_seconds", "train_wait_seconds")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--case", action="append", help="seconds of ENVIRONMENT,TRAINING; default: 2,1 1.5,1.5 and 1,2")
    parser.add_argument("--json", action="store_true")
    arguments, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=256, **sizes)).save_pretrained(folder)
        with rm.Trainer(folder) as trainer:
            for number, case in enumerate(arguments.case or ["2,1", "1.5,1.5", "1,2"]):
                waits = [float(seconds) for seconds in case.split(",")]
                apart = measure(trainer, f"{folder}/apart-{number}", arguments.steps, 0, *waits)
                together = measure(trainer, f"{folder}/together-{number}", arguments.steps, 2, *waits)
                stages = {"rollouts": apart["train_wait_seconds"], "training": apart["train_seconds"]}
                times = stages | {"in turns": apart["seconds"], "overlapped": together["seconds"]}
                results.append(times | {"overlapped / slower": together["seconds"] / max(stages.values())})
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        for cells in (results[0], ["---"] * 5, *([f"{value:.2f}" for value in row.values()] for row in results)):
            print(f"| {' | '.join(cells)} |")
    return int(any(row["overlapped / slower"] > 1.1 for row in results))


if __name__ == "__main__":
    sys.exit(main())
