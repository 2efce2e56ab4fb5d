"""Models whose `train` and `eval` do more than set a flag."""

import model_fixtures
import torch
from torch import nn
from torch.nn import functional as F


class MergingAdapter(nn.Module):
    """A low-rank update of a frozen linear layer, which `eval()` merges and `train()` unmerges."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.is_merged = layer, False
        self.up = nn.Parameter(torch.linspace(-0.3, 0.3, layer.out_features)[:, None])
        self.down = nn.Parameter(torch.linspace(0, 0.1, layer.in_features)[None])

    def train(self, mode=True):
        if mode == self.is_merged:
            self.layer.weight.data += (self.up @ self.down).detach() * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.layer(x) + (0 if self.is_merged else F.linear(x, self.up @ self.down))


def build_adapter_model():
    model = model_fixtures.build_small_cnn().requires_grad_(False)
    model[-1] = MergingAdapter(model[-1])
    return model.eval()


class LazyCacheModel(nn.Module):
    """The first pass in evaluation mode fills a cache, which `train(clearing_mode)` clears."""

    def __init__(self, clearing_mode=True):
        super().__init__()
        self.network, self.offset = (
            model_fixtures.build_small_cnn(),
            nn.Parameter(torch.zeros(3, 12, 12)),
        )
        self.cache, self.clearing_mode = {}, clearing_mode

    def train(self, mode=True):
        if mode is self.clearing_mode:
            self.cache.clear()
        return super().train(mode)

    def forward(self, x):
        offset = self.offset.tanh()
        return self.network(x + (offset if self.training else self.cache.setdefault(0, offset)))


class EagerCacheModel(nn.Module):
    """`eval()` computes an attribute that `forward` needs, as in TinyViT."""

    def __init__(self):
        super().__init__()
        self.network, self.offset = (
            model_fixtures.build_small_cnn(),
            nn.Parameter(torch.zeros(3, 12, 12)),
        )

    def train(self, mode=True):
        self.cache = None if mode else self.offset.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return self.network(x + (self.offset.tanh() if self.training else self.cache))
