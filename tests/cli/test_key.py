import json

import pytest

from rankmesh.cli.main import run

THEIRS = "ed25519:" + "ab" * 32


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKMESH_HOME", str(tmp_path))


def test_show_prints_one_lasting_public_key_and_no_secret(tmp_path, capsys):
    assert run(["key", "show"]) == 0
    plain = capsys.readouterr()
    assert run(["key", "show", "--json"]) == 0
    report = capsys.readouterr().out
    public = plain.out.strip()
    assert json.loads(report) == {"public_key": public, "source": str(tmp_path / "signing.key"), "trusted": [public]}
    assert (tmp_path / "signing.key").read_text()[-40:-1] not in plain.out + plain.err + report


def test_trust_adds_a_key_once(capsys):
    assert run(["key", "trust", THEIRS]) == 0
    assert "now trusted" in capsys.readouterr().out
    assert run(["key", "trust", THEIRS, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"public_key": THEIRS, "added": False}
    run(["key", "show", "--json"])
    assert THEIRS in json.loads(capsys.readouterr().out)["trusted"]


@pytest.mark.parametrize("bad", [THEIRS[:-1], "ed25519-secret:" + "ab" * 32])
def test_trust_refuses_what_is_no_public_key_without_repeating_it(bad, tmp_path, capsys):
    assert run(["key", "trust", bad]) == 2
    message = capsys.readouterr().err
    assert "not a public key" in message and "abab" not in message
    assert list(tmp_path.iterdir()) == []
