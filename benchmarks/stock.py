"""The addition model from torch's stock layers: the peer of the benchmarks and of the tests."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Task
from grokadd.tasks.tokens import EOS, EQUALS, PAD

_STOCK_NAMES = {
    "qkv.": "self_attn.in_proj_",
    "out.": "self_attn.out_proj.",
    "up.": "linear1.",
    "down.": "linear2.",
}
_DECODING_BATCH, _LONGEST_REPLY = 512, 7


def _stock_name(name: str) -> str:
    for ours, theirs in _STOCK_NAMES.items():
        name = name.replace("." + ours, "." + theirs)
    return name


class StockTransformer(nn.Module):
    """`torch.nn.TransformerEncoderLayer`s, on the CPU, with the weights of `model`."""

    positions: Tensor

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        source, config = copy.deepcopy(model).cpu(), model.config
        self.embedding, self.norm, self.head = source.embedding, source.norm, source.head
        self.embedding_factor = config.embedding_factor
        if config.prenorm:
            self.positions = source.positions
        else:
            self.register_buffer("positions", source.positions)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                config.width, config.heads, config.ffn_width, config.dropout, "gelu",
                batch_first=True, norm_first=config.prenorm,
            )
            for _ in model.layers
        )  # fmt: skip
        self.load_state_dict({_stock_name(k): v for k, v in source.state_dict().items()})

    def counterparts(self, model: Transformer) -> list[Tensor]:
        """Our parameters in the order of `model`'s."""
        return [self.get_parameter(_stock_name(name)) for name, _ in model.named_parameters()]

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.embedding(tokens) * self.embedding_factor + self.positions[:length]
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))

    def summed_loss(self, tokens: Tensor, answer_only: bool) -> Tensor:
        targets = tokens[:, 1:]
        if answer_only:
            targets = targets.masked_fill((tokens[:, :-1] == EQUALS).cumsum(1) == 0, PAD)
        logits = self(tokens[:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(
            logits, targets.flatten(), ignore_index=PAD, reduction="sum"
        )


@torch.inference_mode()
def decode_token_by_token(
    model: StockTransformer, task: Task, problems: Problems
) -> list[list[int]]:
    """Greedy replies with their EOS. Batches have one length, and finished rows leave them."""
    model.eval()
    sequences, device = task.encode(problems), model.head.weight.device
    prompts, lengths = sequences.tokens, sequences.first + 1
    batch = _DECODING_BATCH if device.type == "cpu" else len(problems)
    replies: list[list[int]] = [[] for _ in problems]
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.split(alike, range(batch, len(alike), batch)):
            tokens = torch.from_numpy(prompts[rows, :length]).long().to(device)
            for _ in range(_LONGEST_REPLY):
                chosen = model(tokens)[:, -1].argmax(1)
                for row, token in zip(rows.tolist(), chosen.tolist(), strict=True):
                    replies[row].append(token)
                going = chosen != EOS
                tokens, rows = (
                    torch.cat([tokens, chosen[:, None]], 1)[going],
                    rows[going.cpu().numpy()],
                )
                if not len(rows):
                    break
    return replies
