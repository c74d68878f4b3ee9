"""An on-policy loop written by hand: python examples/rl_own_loop.py [MODEL [STEPS]]

It rewards answers with few letters.
"""

import sys
from statistics import fmean

import rankmesh as rm

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
QUESTIONS = ["What colour is the sky?", "What do cows drink?", "What is ice made of?"]

with rm.Trainer(model) as trainer:
    slot = trainer.lora("policy", rank=8)
    with slot.policy().result() as policy:  # each request gets the slot's newest weights
        while slot.step < steps:
            question = QUESTIONS[slot.step % len(QUESTIONS)]
            group = policy.sample_sync([{"role": "user", "content": question}], n=8, max_tokens=16)
            rewards = [-len(one.text) / 100 for one in group]
            samples = [one.to_sample(reward - fmean(rewards)) for one, reward in zip(group, rewards, strict=True)]
            result = slot.forward_backward(samples, "importance_sampling").result()
            slot.optim_step(rm.Adam(lr=3e-4), grad_scale=1 / result.scored_tokens)
            print(f"step {slot.step}: reward {fmean(rewards):.3f}, version {group[0].version}: {group[0].text!r}")
