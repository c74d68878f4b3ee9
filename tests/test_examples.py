"""The examples, run as a user would, on a tiny chat model."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rankmesh as rm
from tests.pipeline.chat_models import save_chat_model
from tests.reference import save_random_adapter

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=2048)


def run(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


def test_the_supervised_loop_learns_and_goes_on_from_its_checkpoint(model, tmp_path):
    first = losses(run("examples/supervised.py", model, "examples/ferry.jsonl", tmp_path, 3))
    second = losses(run("examples/supervised.py", model, "examples/ferry.jsonl", tmp_path, 12))
    assert (list(first), list(second)) == ([1, 2, 3], list(range(4, 13)))
    assert second[12] < first[1]
    assert rm.Checkpoint.open(tmp_path).step == 12


def test_dpo_starts_at_log_two_and_falls(model):
    steps = losses(run("examples/dpo.py", model))
    assert steps[1] == pytest.approx(0.6931, abs=2e-4)
    assert steps[8] < 0.6


def test_two_ranks_under_torchrun_report_the_losses_of_one_process(model, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    two = losses(run(*torchrun, "examples/under_torchrun.py", model, tmp_path / "two"))
    one = losses(run("examples/under_torchrun.py", model, tmp_path / "one"))
    assert two[5] < two[1]
    assert two == pytest.approx(one, abs=2e-3)
    assert rm.Checkpoint.open(tmp_path / "two").contents.topology == rm.Topology(dp=2)


def test_answers_are_shown_before_and_after(model, tmp_path):
    output = run("examples/answers.py", model, save_random_adapter(model, tmp_path))
    before, after = (re.findall(f"  {word}: +(.*)", output) for word in ("before", "after"))
    assert len(before) == len(after) == 3
    assert before != after


def test_the_benchmark_agrees_with_its_peers(model):
    output = run("benchmarks/step.py", "--model", model, "--case", "20x3x5", "--repeats", 2)
    assert float(re.search(r"agree within (\S+)\.", output)[1]) < 1e-5
