"""The instructions on blocks, through a tensor that names each element's block.

That serves any memory order, and joined tensors whose last blocks are short.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgd.backends.memory import Layout
from torchgd.language.domains import BLOCK_SIZE, blocks_in


class Blocks(NamedTuple):
    owners: Tensor
    total: int

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "Blocks":
        total = blocks_in(layout.numel)
        index = torch.arange(total, device=device)[:, None].expand(-1, BLOCK_SIZE).contiguous()
        return cls(index.as_strided(*layout), total)

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block[self.owners]

    def largest(self, elements: Tensor) -> Tensor:
        start = elements.new_zeros(self.total)
        return start.scatter_reduce_(0, self.owners.flatten(), elements.flatten(), "amax")
