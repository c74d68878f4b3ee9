"""Direct preference optimization as a custom loss: python examples/dpo.py MODEL

A pair is a nested list, so it stays in one micro-batch, where its prompt is computed once.
"""

import sys

import torch.nn.functional as F

import rankmesh as rm

BETA = 0.1
PREFERENCES = [  # a question, the better answer, the worse one
    ("What is the capital of Norway?", "Oslo.", "Well, there are many lovely cities in Norway."),
    ("What is 7 times 8?", "56.", "That is a great question about multiplication!"),
    ("Which planet is closest to the sun?", "Mercury.", "The solar system is a fascinating place."),
]


def dpo(pair, outputs):
    """Runs on the ranks. `meta` holds each answer's log-probability under the base model."""
    better, worse = (output.logprobs.sum() - sample.meta for sample, output in zip(pair, outputs, strict=True))
    return -F.logsigmoid(BETA * (better - worse)), {"margin": better - worse}


with rm.Trainer(sys.argv[1]) as trainer:

    def answered(question, answer):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        (sample,) = rm.chat_samples(messages, trainer.tokenizer)
        return sample

    pairs = [[answered(question, answer) for answer in answers] for question, *answers in PREFERENCES]
    pairs = [
        [sample.replace(meta=output.logprobs.sum().item()) for sample, output in zip(pair, outputs, strict=True)]
        for pair, outputs in zip(pairs, trainer.base.forward(pairs).result(), strict=True)
    ]

    policy = trainer.lora("policy", rank=8)
    for _ in range(8):
        step = policy.forward_backward(pairs, dpo)
        policy.optim_step(rm.Adam(lr=2e-4), grad_scale=1 / len(pairs))
        loss, margin = step.result().loss / len(pairs), step.result().metrics["margin"] / len(pairs)
        print(f"step {policy.step}: loss {loss:.4f}, margin {margin:.2f}")
