"""A whole supervised loop: python examples/supervised.py MODEL CHATS.jsonl OUT [STEPS]

Run it again with more steps, on any number of GPUs, and it goes on from its checkpoint.
"""

import json
import random
import sys
from pathlib import Path

import rankmesh as rm

model, data, out = sys.argv[1:4]
steps = int(sys.argv[4]) if len(sys.argv) > 4 else 10

with rm.Trainer(model) as trainer:
    rows = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").splitlines()]
    conversations = [rm.chat_samples(row["messages"], trainer.tokenizer) for row in rows]
    try:
        policy = trainer.load(out)
    except rm.CheckpointNotFound:
        policy = trainer.lora("policy", rank=16)

    while policy.step < steps:
        chosen = random.Random(policy.step).sample(conversations, min(8, len(conversations)))
        result = policy.forward_backward([sample for samples in chosen for sample in samples]).result()
        policy.optim_step(rm.Adam(lr=5e-4, clip=1.0), grad_scale=1 / result.scored_tokens)
        loss, sharing = result.loss / result.scored_tokens, result.tokens / result.packed_tokens
        print(f"step {policy.step}: loss {loss:.4f}, {sharing:.1f} times fewer tokens by sharing")
        if policy.step % 50 == 0 or policy.step == steps:
            policy.save(f"{out}/step-{policy.step:06d}")  # written while training goes on; the block waits for it
