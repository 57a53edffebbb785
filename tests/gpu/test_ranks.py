import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import pretend_cuda


@pytest.mark.gpu
def test_two_ranks_match_the_oracle_and_keep_to_their_own_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    device = ["-m", "tests.pretend_cuda"] if pretend_cuda.is_installed() else []
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    subprocess.run([sys.executable, *device, "-m", "tests.gpu.two_ranks"], env=environment, check=True)
