"""The promise, through Monarch: packing, sharing and the number of ranks never change the result."""

import pytest

import rankmesh as rm
from tests.cases import assert_close, assert_identical, by_name, completions, every_head_loss, mixed_samples
from tests.reference import Reference

ADAM = rm.Adam(lr=1e-2, eps=1e-3, weight_decay=0.1, clip=50.0)
KINDS = pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])


@pytest.fixture(scope="module")
def trainers(tiny_model):
    started = {dp: rm.Trainer(tiny_model(), topology=rm.Topology(dp=dp), max_tokens=64) for dp in (1, 2, 3)}
    yield started
    for trainer in started.values():
        trainer.close()


@KINDS
@pytest.mark.parametrize("depth", [0, 1, 2, 3, 5])
def test_every_head_and_gradient_equals_that_of_transformers(trainers, tiny_model, tiny_adapter, depth, full):
    samples = mixed_samples(0, depth)
    reference = Reference(tiny_model(), None if full else tiny_adapter())
    outputs = [reference.output(sample) for sample in samples]
    sum(map(every_head_loss, samples, outputs)).backward()
    for trainer in trainers.values():
        slot = trainer.full() if full else trainer.load(tiny_adapter())
        forward, _ = slot.forward(samples), slot.forward_backward(samples, every_head_loss)
        gradients, _ = slot.gradients(), slot.close()
        assert_close(by_name(forward.result()), by_name(outputs))
        assert_close(gradients.result(), reference.gradients())


def test_fewer_samples_than_ranks(trainers, tiny_model):
    batch, reference, slot = completions(0)[:1], Reference(tiny_model()), trainers[3].full()
    (expected := reference.cross_entropy(batch)).backward()
    result, gradients, _ = slot.forward_backward(batch), slot.gradients(), slot.close()
    assert result.result().loss == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients.result(), reference.gradients())


def train_to(slot, last_step):
    while slot.step < last_step:
        slot.forward_backward(completions(slot.step))
        slot.optim_step(ADAM)
    return slot.weights().result()


@KINDS
def test_resuming_is_exact_on_the_same_topology_and_close_on_others(trainers, tmp_path, full):
    slot = trainers[2].full() if full else trainers[2].lora("policy")
    halfway = train_to(slot, 3)
    saved = slot.save(tmp_path)
    uninterrupted = train_to(slot, 7)  # while the checkpoint is written
    slot.close()
    for dp, trainer in trainers.items():
        resumed = trainer.load(saved.result().url)
        assert_identical(resumed.weights().result(), halfway)
        (assert_identical if dp == 2 else assert_close)(train_to(resumed, 7), uninterrupted)
        resumed.close()


def test_a_seed_gives_the_same_adapter_on_any_number_of_ranks(trainers):
    slots = [trainer.lora("seeded", seed=3) for trainer in trainers.values()]
    first, *others = [slot.weights().result() for slot in slots]
    for slot in slots:
        slot.close()
    for weights in others:
        assert_identical(weights, first)
