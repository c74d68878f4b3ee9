"""The engine without a controller: torchrun --standalone --nproc-per-node 2 examples/under_torchrun.py MODEL OUT

Every rank runs this program and passes the same batch. Each computes its share, and all get the whole result.
"""

import sys

import rankmesh as rm

model, out = sys.argv[1:3]
PROMPT = "The ferry to the island leaves at nine, and the last one back leaves at six. "
ENDINGS = ["Bring a coat.", "Tickets are sold on board.", "Bicycles travel free.", "It does not sail in a storm."]

with rm.TrainerRank(model) as rank:  # a data-parallel rank for each process; or topology=rm.Topology(...)
    encode = rank.tokenizer.encode
    batch = [rm.Sample.from_completion(encode(PROMPT), encode(text, add_special_tokens=False)) for text in ENDINGS]
    policy = rank.lora("policy")
    for _ in range(5):
        result = policy.forward_backward(batch)
        policy.optim_step(rm.Adam(lr=5e-4), grad_scale=1 / result.scored_tokens)
        if rank.rank == 0:
            print(f"step {policy.step}: loss {result.loss / result.scored_tokens:.4f}")
    policy.save(f"{out}/step-{policy.step:06d}")
