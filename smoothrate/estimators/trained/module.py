"""The trained transformer in plain torch. This defines the mathematics, and makes the predictions.

It is one block of the paper's class, in a form with few parameters:

1. The embedding scales each channel.
2. A head attends by a learned score for each offset, which is what queries and keys give under a
   full Fourier position code. Its value is one number: a learned mixture of the channels.
3. A first layer of ReLUs reads the heads, each unit one head.
4. A second layer reads `width` sums of those units, with a bundle of ReLUs on each sum.
5. The output is a weighted sum of the second layer.

`in_paper_form` writes the same function with the paper's own matrices.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate.estimators.trained.weights import Weights
from smoothrate.networks.transformer import Block, Transformer


class OffsetTransformer(nn.Module):
    """Maps (n, length, channels) to (n, length − 2·radius).

    Inputs are standardised by `centre` and `spread`, and outputs scaled back by `mean` and `scale`.
    """

    logits: Tensor
    values: Tensor
    embedding: Tensor
    gain: Tensor
    bias: Tensor
    mixing: Tensor
    shift: Tensor
    readout: Tensor
    constant: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        weights: Weights,
        centre: np.ndarray | float = 0.0,
        spread: np.ndarray | float = 1.0,
        mean: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        for name, array in weights.named().items():
            self.register_parameter(name, nn.Parameter(torch.tensor(array)))
        for name, value in (("centre", centre), ("spread", spread)):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.mean, self.scale = mean, scale

    def attention(self) -> Tensor:
        """(heads, 2·radius + 1): each head's weights on the offsets −radius..radius."""
        return self.logits.softmax(dim=1)

    def _value_vectors(self) -> Tensor:
        # Over the length of the attention, so that a head's spread stays the same as it sharpens.
        return self.values / self.attention().norm(dim=1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = ((x - self.centre) / self.spread).to(self.embedding.dtype) * self.embedding
        values = (tokens @ self._value_vectors().T).unfold(1, self.logits.shape[1], 1)
        heads = (values * self.attention()).sum(dim=3)  # (n, outputs, heads)
        first = torch.addcmul(self.bias, heads[..., None], self.gain).relu()
        sums = first.flatten(2) @ self.mixing.flatten(0, 1)
        second = (sums[:, :, None] + self.shift).relu()
        out = second.flatten(2) @ self.readout.flatten() + self.constant
        return out.double() * self.scale + self.mean

    @torch.no_grad()
    def in_paper_form(self, clip: float = math.inf) -> Transformer:
        """The same function as embedding, position code, Q, K, V and dense ReLU layers."""
        (heads, window), units = self.logits.shape, self.gain.shape[1]
        (bundle, width), channels = self.shift.shape, len(self.embedding)
        harmonics = max(1, window // 2)
        first_slot = 2 * harmonics + channels
        sizes = [first_slot + heads, heads * units, bundle * width, 1]
        with torch.random.fork_rng(devices=[]):  # the layers draw weights, which are replaced
            block = Block(window // 2, heads, sizes, key_size=2 * harmonics)
        model = Transformer(channels, [block], clip, harmonics).double()
        own = {name: weight.double().cpu() for name, weight in self.state_dict().items()}
        tokens, slots = slice(2 * harmonics, first_slot), first_slot + torch.arange(heads)
        scaled = own["embedding"] / own["spread"]
        model.embedding[tokens] = scaled.diag()
        model.score_offsets(block, own["logits"])
        vectors = self._value_vectors().double().cpu()
        block.value[torch.arange(heads), slots, tokens] = vectors
        centres = vectors @ (scaled * own["centre"])  # the class's embedding has no bias
        first, second, out = block.linears()
        first.weight.zero_()
        first.weight[torch.arange(heads * units), slots.repeat_interleave(units)] = own[
            "gain"
        ].ravel()
        first.bias.copy_((own["bias"] - own["gain"] * centres[:, None]).ravel())
        second.weight.copy_(own["mixing"].flatten(0, 1).T.repeat(bundle, 1))
        second.bias.copy_(own["shift"].ravel())
        out.weight.copy_(self.scale * own["readout"].ravel())
        out.bias.copy_(self.scale * own["constant"] + self.mean)
        return model
