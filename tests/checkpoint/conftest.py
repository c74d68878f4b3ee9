import uuid

import fsspec
import pytest


@pytest.fixture(params=["local", "memory"])
def url(request, tmp_path):
    """A folder that does not exist yet."""
    if request.param == "local":
        yield str(tmp_path / "run")
        return
    root = f"memory://{uuid.uuid4().hex}"
    yield f"{root}/run"
    if (memory := fsspec.filesystem("memory")).exists(root):
        memory.rm(root, recursive=True)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RANKMESH_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
