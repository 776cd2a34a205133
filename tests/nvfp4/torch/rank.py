"""One process of the parallel tests. `rank.py DEVICE PARALLEL:CHECKPOINT...` saves what it sees in each."""

import sys
from pathlib import Path

import pytest
import torch

import nvfp4.torch
from nvfp4._checkpoints.layers import Layer
from tests.nvfp4.torch.architectures import logits

read, weight = {}, Layer.weight


def counted(layer, *part):
    q = weight(layer, *part)
    read[layer.name] = read.get(layer.name, 0) + q.codes.nbytes
    return q


if __name__ == "__main__":
    Layer.weight = counted
    for parallel, _, path in (argument.partition(":") for argument in sys.argv[2:]):
        read.clear()
        model = nvfp4.torch.from_pretrained(path, parallel=parallel, device_map=sys.argv[1])
        with pytest.raises(ValueError, match="only a part"):
            model.save_pretrained(Path(path, "saved"))
        seen = {"logits": logits(model).cpu(), "read": read}
        torch.save(seen, Path(path, f"{parallel}-{torch.distributed.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
