import numpy as np
import pytest
import torch

import rankmesh as rm
from tests.cases import assert_close, completions, mixed_samples
from tests.reference import Reference


@pytest.fixture
def slot(tiny_model, tiny_adapter):
    with rm.TrainerRank(tiny_model(), max_tokens=60) as rank:
        yield rank.load(tiny_adapter())


@pytest.fixture
def reference(tiny_model, tiny_adapter):
    return Reference(tiny_model(), tiny_adapter())


FORMULAS = {
    "cross_entropy": lambda p, r, a, low, high: -p,
    "importance_sampling": lambda p, r, a, low, high: -r * a,
    "ppo": lambda p, r, a, low=0.8, high=1.2: -torch.minimum(r * a, r.clamp(low, high) * a),
    "cispo": lambda p, r, a, low=0.0, high=4.0: -r.clamp(low, high).detach() * a * p,
}


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in FORMULAS), ("ppo", {"low": 0.5, "high": 2.0}), ("cispo", {"low": 0.7, "high": 1.1})],
)
def test_a_named_loss_and_its_gradient_follow_the_formula(slot, reference, name, options):
    rng = np.random.default_rng(0)
    samples, expected = [], 0
    for sample in (sample for sample in mixed_samples(1, 2) if sample.targets is not None):
        p = reference.output(sample).logprobs
        weights, advantages, noise = torch.tensor(rng.normal(size=(3, *p.shape)), dtype=torch.float32)
        old = p.detach() + noise
        bounds = options if name in ("ppo", "cispo") else {"low": None, "high": None}
        terms = FORMULAS[name](p, (p - old).exp(), advantages, **bounds)
        expected = expected + (weights * terms)[torch.tensor(sample.targets != -100)].sum()
        samples.append(sample.replace(weights=weights, advantages=advantages, old_logprobs=old))
    expected.backward()

    assert slot.evaluate(samples, name, loss_options=options).loss == pytest.approx(expected.item(), rel=1e-4)
    result = slot.forward_backward(samples, name, loss_options=options)
    assert result.loss == pytest.approx(expected.item(), rel=1e-4)
    assert result.tokens == sum(len(sample.tokens) for sample in samples)
    assert result.scored_tokens == sum((sample.targets != -100).sum() for sample in samples)
    assert_close(slot.gradients(), reference.gradients())
    for sample, output in zip(samples, result.outputs, strict=True):
        assert (output.logits, output.hidden, output.top_k_tokens) == (None, None, None)
        assert (output.entropy is not None) == sample.entropy


@pytest.mark.parametrize(
    ("name", "advantage"), [("ppo", 1.0), ("ppo", 0.0), ("cispo", -1.0), ("importance_sampling", 0.0)]
)
def test_a_ratio_that_overflows_is_harmless_where_it_is_clipped_or_unused(slot, name, advantage):
    sample = rm.Sample.from_completion([1, 2], [3, 4], advantages=advantage, old_logprobs=-1e4)
    assert np.isfinite(slot.forward_backward([sample], name).loss)
    assert not slot.optim_step(rm.Adam(1e-3)).skipped


def test_splitting_a_batch_into_calls_changes_nothing(slot):
    batch = completions(0)
    whole = slot.forward_backward(batch).loss
    expected = slot.gradients()
    slot.zero_grad()
    first = slot.forward_backward(batch[:3]).loss
    slot.gradients()
    slot.evaluate(batch)
    assert first + slot.forward_backward(batch[3:]).loss == pytest.approx(whole, rel=1e-6)
    assert_close(slot.gradients(), expected)


def test_a_group_reaches_the_loss_whole_and_comes_back_nested(slot, reference):
    a, b, c, d = completions(0)[:4]

    def loss(samples, outputs):
        if isinstance(samples, rm.Sample):
            return -outputs.logprobs.sum(), {"singles": 1}
        margin = outputs[0].logprobs.sum() - outputs[-1].logprobs.sum()
        return torch.nn.functional.softplus(0.1 * margin), {"members": len(samples), "margin": margin}

    result = slot.forward_backward([[a, b], c, (d,)], loss)
    first, second, third, fourth = map(reference.output, (a, b, c, d))
    expected = loss([a, b], [first, second])[0] + loss(c, third)[0] + loss([d], [fourth])[0]
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    assert (result.metrics["singles"], result.metrics["members"]) == (1, 3)
    assert result.metrics["margin"] == pytest.approx((first.logprobs.sum() - second.logprobs.sum()).item(), rel=1e-4)
    assert [type(entry) for entry in result.outputs] == [list, rm.Output, list]
    assert_close({"b": result.outputs[0][1].logprobs}, {"b": second.logprobs})
    assert_close(slot.gradients(), reference.gradients())


def test_a_custom_loss_sees_tensors_with_the_weights_filled_in(slot):
    seen = []

    def loss(sample, output):
        seen.append(sample)
        return output.logprobs.sum()

    slot.evaluate([rm.Sample([5, 6, 7], [6, -100, 8], meta={"id": 4})], loss)
    (sample,) = seen
    assert (sample.tokens.dtype, sample.targets.tolist()) == (torch.int64, [6, -100, 8])
    assert (sample.weights.tolist(), sample.advantages, sample.meta) == ([1, 0, 1], None, {"id": 4})


OUTSIDE = torch.ones(3, requires_grad=True)


class Unlucky(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 1 / 0)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda sample, output: {}["oops"], r"samples\[\d+\]: KeyError: 'oops'\nTraceback"),
        (lambda sample, output: output.logprobs, "returned a tensor of shape"),
        (lambda sample, output: output.logprobs.sum().item(), "Return a scalar tensor"),
        (lambda sample, output: None, "returned None"),
        (lambda sample, output: (output.logprobs.sum(), {"name": "text"}), "metric 'name'"),
        (lambda sample, output: output.logprobs.sum() * OUTSIDE.sum(), r"shape \[3\] that is not in the slot"),
        (lambda sample, output: Unlucky.apply(output.logprobs).sum(), "backward pass: ZeroDivisionError"),
        (lambda sample, output: exit(1), "SystemExit"),
    ],
)
def test_a_bad_loss_is_a_step_error_until_zero_grad(slot, tmp_path, loss, message):
    batch = completions(0)
    slot.forward_backward(batch)
    expected = slot.gradients()
    with pytest.raises(rm.StepError, match=message):
        slot.forward_backward(batch, loss)
    for refused in (
        lambda: slot.forward_backward(batch),
        lambda: slot.optim_step(rm.Adam(1)),
        lambda: slot.save(tmp_path),
    ):
        with pytest.raises(rm.StepError, match="zero_grad"):
            refused()
    assert len(slot.forward(batch)) == len(batch)
    assert slot.step == 1
    slot.zero_grad()
    assert slot.step == 0
    slot.forward_backward(batch)
    assert_close(slot.gradients(), expected, tolerance=0)


def test_a_loss_that_fails_in_evaluate_leaves_training_alone(slot):
    slot.forward_backward(completions(0))
    with pytest.raises(rm.StepError):
        slot.evaluate(completions(0), lambda sample, output: 1 / 0)
    assert slot.optim_step(rm.Adam(1e-3)).grad_norm > 0


def test_a_batch_that_scores_nothing_has_no_loss_and_no_gradient(slot):
    result = slot.forward_backward([rm.Sample([1, 2], [-100, -100])])
    assert (result.loss, result.scored_tokens, result.outputs[0].logprobs.tolist()) == (0, 0, [0, 0])
    assert slot.optim_step(rm.Adam(1e-3)).grad_norm == 0
