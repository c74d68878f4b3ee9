import json
import subprocess
import sys

import pytest

from rankmesh.cli.main import run
from tests.checkpoint.saves import flip, make_contents, save


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A run with one checkpoint of each status."""
    folder = tmp_path / "run"
    for step in (9, 10, 11):
        save(folder / f"step-{step}", make_contents(step, extra={"cursor": step * 8}))
    flip(folder / "step-10/manifest.json", 400)
    (folder / "step-11/manifest.json").unlink()
    with monkeypatch.context() as patch:
        patch.setenv("RANKMESH_SIGNING_KEY", "ed25519-secret:" + "2" * 64)
        save(folder / "step-12", make_contents(12))
    return folder


@pytest.fixture
def ckpt(capsys):
    def command(*arguments):
        status = run(["ckpt", *map(str, arguments)])
        return status, *capsys.readouterr()

    return command


def test_ls_gives_each_checkpoint_its_status_in_order_of_step(ckpt, folder):
    expected = [(9, "ok"), (10, "corrupt"), (11, "incomplete"), (12, "untrusted")]
    for place in (folder, folder.parent):
        status, out, _ = ckpt("ls", place, "--json")
        rows = [(row["url"], row["step"], row["status"]) for row in json.loads(out)]
        assert (status, rows) == (0, [(str(folder / f"step-{step}"), step, word) for step, word in expected])
    status, out, _ = ckpt("ls", folder)
    assert [line.split()[:2] for line in out.splitlines()[1:5]] == [[str(step), word] for step, word in expected]
    assert "rankmesh key trust ed25519:" in out


def test_ls_of_one_checkpoint_or_of_none(ckpt, folder):
    assert [row["step"] for row in json.loads(ckpt("ls", folder / "step-9", "--json")[1])] == [9]
    assert ckpt("ls", folder / "absent", "--json") == (0, "[]\n", "")
    assert "no checkpoints" in ckpt("ls", folder / "absent")[1]


def test_names_cannot_command_the_terminal(ckpt, tmp_path):
    save(tmp_path / "a\x1b[2J", make_contents(extra={"note": "\x9b2J"}))
    for command in ("ls", "show", "verify"):
        out = ckpt(command, tmp_path)[1]
        assert r"a\x1b[2J" in out and not {"\x1b", "\x9b"} & set(out)


def test_show_gives_the_settings_and_on_request_the_tensors(ckpt, folder):
    report = json.loads(ckpt("show", folder / "step-9", "--json", "--tensors")[1])
    assert (report["step"], report["extra"], report["lora"]["rank"]) == (9, {"cursor": 72}, 2)
    assert report["parameters"] == 2 * (8 + 8) + 2 * (12 + 8)
    assert report["tensors"]["exp_avg/model.layers.0.mlp.down_proj.lora_A.weight"] == [2, 12]
    status, out, _ = ckpt("show", folder / "step-9")
    assert status == 0
    assert all(words in out for words in ("LoRA of rank 2", "org/model at abc", "dp=2", report["signer"]))


def test_verify_passes_only_an_intact_trusted_checkpoint(ckpt, folder):
    status, out, _ = ckpt("verify", folder / "step-9", "--json")
    assert (status, json.loads(out)["ok"]) == (0, True)
    flip(next((folder / "step-9").rglob("rank-*")))
    for name in ("step-9", "step-10", "step-11", "step-12", "absent", "."):
        status, out, err = ckpt("verify", folder / name, "--json")
        assert (status, json.loads(out)["ok"]) == (1, False)
        assert json.loads(out)["problem"] in err


def test_bad_usage_is_status_2(ckpt):
    assert [ckpt(*arguments)[0] for arguments in (["verify"], ["ls", ""], ["ls", ".", "--depth=-1"])] == [2, 2, 2]


def test_the_commands_import_nothing_heavy(folder):
    program = f"""
import sys
from rankmesh.cli.main import run
assert run(["ckpt", "verify", {str(folder / "step-9")!r}]) == run(["key", "show"]) == 0
print(sorted({{"torch", "transformers", "huggingface_hub", "monarch", "fsspec"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
