"""Draws a run's reward over time: python benchmarks/rl_curve.py runs/animals/metrics.jsonl docs/rl-curve.svg"""

import itertools
import json
import sys
from pathlib import Path

if len(sys.argv) != 3:
    sys.exit(__doc__)
rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
minutes = list(itertools.accumulate(row["seconds"] / 60 for row in rows))
training = [(when, row["reward"]) for when, row in zip(minutes, rows, strict=True)]
held_out = [(0.0, row["initial_eval_reward"]) for row in rows if "initial_eval_reward" in row]
held_out += [(when, row["eval_reward"]) for when, row in zip(minutes, rows, strict=True) if "eval_reward" in row]
rewards = [0, 1, *(reward for _, reward in training + held_out)]
low, high = min(rewards), max(rewards)


def place(when, reward):
    return round(50 + 560 * when / minutes[-1], 1), round(250 - 220 * (reward - low) / (high - low), 1)


def label(x, y, text, anchor="middle", colour="#555"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


parts = ['<rect width="640" height="300" fill="white"/>', label(330, 290, f"minutes of training ({len(rows)} steps)")]
for tick in range(6):
    x, y = place(when := minutes[-1] * tick / 5, reward := low + (high - low) * tick / 5)
    parts += [f'<path d="M50 {y}H610" stroke="#ddd"/>', label(42, y + 4, f"{reward:.1f}", "end")]
    parts.append(label(x, 270, f"{when:.1f}"))
for name, points, colour, x in (("training", training, "#1f9d6b", 50), ("held-out", held_out, "#e8823a", 170)):
    line = " ".join("{},{}".format(*place(*point)) for point in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
    parts.append(label(x, 18, f"{name} reward", "start", colour))
parts += ['<circle cx="{}" cy="{}" r="4" fill="#e8823a"/>'.format(*place(*point)) for point in held_out]
head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 300" font-family="sans-serif" font-size="13">'
Path(sys.argv[2]).write_text("\n".join([head, *parts, "</svg>\n"]))
print("Held-out reward:", ", ".join(f"{reward:.2f} at {when:.1f} min" for when, reward in held_out))
