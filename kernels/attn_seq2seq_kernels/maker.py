"""Who made this machine's processor. Torch's BLAS is at its best on Intel's, so thresholds differ by maker."""

import torch

_NAME = torch.cpu.get_capabilities().get("cpu_name", "")
IS_INTEL = "Intel" in _NAME
IS_AMD = "AMD" in _NAME or bool(torch.cpu.get_capabilities().get("sse4a"))  # which no other maker has
