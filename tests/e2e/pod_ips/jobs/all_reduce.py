"""One rank under torchrun. It adds up a tensor of 4 MB with the others, and prints the values."""

from datetime import timedelta

import torch
from torch import distributed

distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
tensor = torch.full((1 << 20,), distributed.get_rank() + 1.0)
distributed.all_reduce(tensor)
print("sums:", tensor.unique().tolist())
distributed.destroy_process_group()
