import functools
import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads or writes the user's keys."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKMESH_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("RANKMESH_SIGNING_KEY", raising=False)
        patch.delenv("RANKMESH_TRUSTED_KEYS", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(variant)` is the folder of a tiny random model, without a tokenizer. Do not change it."""
    from tests.models import save_tiny_model

    return functools.cache(lambda variant="llama": save_tiny_model(tmp_path_factory.mktemp(variant), variant))
