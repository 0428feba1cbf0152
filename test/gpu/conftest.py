import pytest
import torch


@pytest.fixture(scope="session")
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return "cuda"


@pytest.fixture(scope="session")
def fa3_device(device):
    if torch.cuda.get_device_capability()[0] not in (8, 9):
        pytest.skip("FlashAttention 3 needs an Ampere, Ada or Hopper GPU")
    return device
