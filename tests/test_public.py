"""What programs are written against."""

import inspect
import subprocess
import sys

import pytest

import rankmesh as rm
from rankmesh.trainer_rank.standalone import RankSlot

SIGNATURES = {
    "Trainer": "model, *, topology=None, hosts=None, devices=None, dtype='auto', max_tokens=None, recompute='auto', "
    "revision=None, chat_template=None, stall_seconds=300.0",
    "Trainer.lora": "self, name, rank=16, alpha=32, targets=None, seed=0",
    "Trainer.full": "self, name='model'",
    "Trainer.load": "self, url, name=None, optimizer=True, trainable=True",
    "Trainer.restart": "self, topology=None, hosts=None",
    "Slot.forward": "self, samples",
    "Slot.forward_backward": "self, samples, loss='cross_entropy', *, loss_options=None",
    "Slot.evaluate": "self, samples, loss='cross_entropy', *, loss_options=None",
    "Slot.optim_step": "self, adam, *, grad_scale=1.0",
    "Slot.save": "self, url, extra=None",
    "Slot.export": "self, url, merge=False",
    "Slot.policy": "self, sampler=None",
    "Policy.sample": "self, prompt, n=1, max_tokens=256, temperature=1.0, *, top_p=1.0, stop=None, stop_tokens=None, "
    "seed=None, tools=None, template_kwargs=None",
    "Slot.snapshot": "self, name",
    "Checkpoint.open": "url",
    "Checkpoint.ls": "url, *, depth=None",
    "Checkpoint.prune": "url, *, keep=None, best=0, metric=None, mode=None, dry_run=False, quick=False, "
    "idle_hours=24.0",
    "Checkpoint.copy": "self, url",
    "Checkpoint.copy_run": "url, destination, *, progress=None",
    "Checkpoint.diff": "self, other, *, values=False",
    "Checkpoint.export": "self, url, *, merge=False, model=None",
    "Topology": "dp=1, tp=1, pp=1, cp=1, ep=1, virtual_stages=1",
    "Adam": "lr, betas=(0.9, 0.95), eps=1e-08, weight_decay=0.0, clip=None",
    "Sample": "tokens, targets=None, weights=None, advantages=None, old_logprobs=None, top_k=0, logits=False, "
    "hidden=False, entropy=False, temperature=1.0, meta=None",
    "Sample.from_completion": "prompt, completion, *, weights=None, advantages=None, old_logprobs=None, **fields",
    "chat_samples": "messages, tokenizer, *, tools=None, chat_template=None, template_kwargs=None",
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_signature_stays(name):
    owner, _, member = name.partition(".")
    assert signature(getattr(getattr(rm, owner), member) if member else getattr(rm, owner)) == SIGNATURES[name]


def test_a_rank_by_itself_has_the_same_methods():
    for name, method in vars(rm.Slot).items():
        if callable(method) and not name.startswith("_"):
            assert signature(getattr(RankSlot, name)) == signature(method)
    for name in ("lora", "full", "load"):
        assert signature(getattr(rm.TrainerRank, name)) == signature(getattr(rm.Trainer, name))


def test_every_public_name_resolves():
    assert all(getattr(rm, name).__name__ == name for name in rm.__all__)


@pytest.mark.parametrize(
    ("names", "unwanted"), [("rm.Sample, rm.Checkpoint, rm.Topology", "torch"), ("rm.TrainerRank", "monarch")]
)
def test_a_name_loads_only_what_it_needs(names, unwanted):
    program = f"import sys, rankmesh as rm; {names}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
