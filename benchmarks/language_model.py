"""A tiny byte-level transformer, and real English for it that ships with Python."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

CONTEXT = 32
VOCABULARY = 128


class TinyTransformer(nn.Module):
    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        hidden = self.tokens(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def language_reference(held_out: int = 500) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Passages of Python's help topics: training inputs and targets, then held-out ones."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", errors="ignore")
    passages = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    train, test = passages[order[held_out:]], passages[order[:held_out]]
    return train[:, :-1], train[:, 1:], test[:, :-1], test[:, 1:]
