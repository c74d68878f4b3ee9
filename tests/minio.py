"""A real S3 server for tests and scripts. In a test module: `from tests.minio import minio, s3_url  # noqa: F401`."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager

import pytest

BUCKET = "bucket"


@contextmanager
def minio_server(host="127.0.0.1"):
    """Yields the environment variables that lead to a new server, which has the empty bucket `BUCKET`."""
    import s3fs

    with socket.create_server((host, 0)) as probe:
        address = f"{host}:{probe.getsockname()[1]}"
    user, password = "rankmesh", secrets.token_hex(16)
    settings = {"ROOT_USER": user, "ROOT_PASSWORD": password}
    settings |= dict.fromkeys(["UPDATE", "BROWSER", "CALLHOME_ENABLE"], "off")
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        server = subprocess.Popen(
            ["minio", "server", f"{folder}/data", "--address", address, "--certs-dir", f"{folder}/certs"],
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            _wait_until_ready(server, address)
            endpoint = f"http://{address}"
            s3fs.S3FileSystem(endpoint_url=endpoint, key=user, secret=password, skip_instance_cache=True).mkdir(BUCKET)
            yield {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ENDPOINT_URL_S3": endpoint,
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
            server.wait()


def _wait_until_ready(server, address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return direct.open(f"http://{address}/minio/health/cluster", timeout=5).close()
        except OSError:
            time.sleep(0.1)
    raise RuntimeError(f"minio did not start on {address}")


def require_minio():
    """Skip the calling test where there is no MinIO, but never in CI."""
    if not shutil.which("minio"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the program minio (conda-forge's minio-server)")


@pytest.fixture(scope="module")
def minio():
    """Points this process and its children at a new server. Yields an s3fs file system on it, without a cache."""
    require_minio()
    import s3fs

    with minio_server() as variables, pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it first saw
        yield s3fs.S3FileSystem(use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3_url(minio):
    """A folder on that server that does not exist yet."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"
