"""Single-turn reinforcement learning: python examples/rl_single_turn.py [MODEL [OUT [STEPS]]]

The model must pick the animal out of six words, and say nothing else. No held-out list has a word that is trained on.
Run it again, also after Ctrl-C, and it goes on from its checkpoint.
"""

import random
import sys

import rankmesh as rm

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "runs/animals"
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 25

ANIMALS = """tiger horse rabbit sheep goat wolf bear lion fox deer cow pig duck frog snake whale shark eagle owl monkey
camel elephant donkey turtle spider squirrel ant moth worm snail salmon trout lizard swan crow pigeon hawk otter
beaver panda gorilla kitten puppy lamb pony beetle butterfly lobster shrimp penguin buffalo hen wasp toad octopus
dolphin chicken cat rat bee zebra goose crab parrot leopard"""
THINGS = """stone cloud bread chair paper table river house music water glass door window pencil bottle shoe road bridge
clock lamp spoon hammer shirt train piano candle sofa knife plate boat truck wall roof brick sand snow cheese butter
soap towel drum flag tent fence chain nail sock hat ring phone camera book map key bell blanket
pillow basket carpet mirror ticket button ladder rope coin wheel"""
INSTRUCTION = [
    {"role": "system", "content": "Reply with one word."},
    {"role": "user", "content": "Which is alive? cup, dog, box"},
    {"role": "assistant", "content": "dog"},
]


def make_scenarios(count, animals, things):
    draw = random.Random(0)
    for _ in range(count):
        words = [animal := draw.choice(animals), *draw.sample(things, 5)]
        draw.shuffle(words)
        question = {"role": "user", "content": f"Which is alive? {', '.join(words)}"}
        yield {"messages": [*INSTRUCTION, question], "answer": animal}


async def rollout(policy, scenario, n=8):
    completions = await policy.sample(scenario["messages"], n=n, max_tokens=4)
    return [rm.Trajectory([one], reward=one.text.strip() == scenario["answer"]) for one in completions]


animals, things = ANIMALS.split(), THINGS.split()
with rm.Trainer(model) as trainer:
    history = rm.PipelineTrainer(
        trainer.lora("policy", rank=8),
        rollout,
        list(make_scenarios(2000, animals[:-10], things[:-10])),
        out=out,
        steps=steps,
        groups_per_step=6,
        adam=rm.Adam(lr=3e-4, clip=1.0),
        max_staleness=1,
        eval_scenarios=list(make_scenarios(48, animals[-10:], things[-10:])),
        eval_every=5,
        eval_rollout=lambda policy, scenario: rollout(policy, scenario, n=4),
    ).run()

rewards = [row[key] for row in history for key in ("initial_eval_reward", "eval_reward") if key in row]
print("Held-out reward:", *(f"{reward:.2f}" for reward in rewards))
