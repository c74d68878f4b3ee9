"""A test that takes `device` runs twice: on a GPU under `-m gpu`, and as a rehearsal of the same code on the CPU."""

import pytest
import torch


@pytest.fixture(params=["rehearsal", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "rehearsal":
        from tests.gpu.rehearsal import rehearsal

        with rehearsal():
            yield torch.device("cpu")
        return
    if not torch.cuda.is_available():
        # A run that asks for the GPU tests must not pass by skipping them all.
        (pytest.fail if request.config.option.markexpr == "gpu" else pytest.skip)("torch sees no GPU")
    # Fresh memory is often zeros, which would hide a kernel that leaves a part of its output unwritten.
    litter = [torch.full((size,), torch.nan, device="cuda") for size in [1 << 28] + [1 << 17] * 256]
    del litter
    yield torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def large(request, device):
    """Whether to use the sizes meant for a GPU. `--whole-matrix` rehearses those too."""
    return device.type == "cuda" or request.config.getoption("--whole-matrix")
