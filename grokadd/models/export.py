"""The built-in transformer as a TransformerLens model, with the same logits.

That library wraps a torch module of an architecture that it knows. Its own native model has our
pre-norm and bare layers, and GPT-1 has the paper's post-norm ones.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from grokadd.models.config import ModelConfig
from grokadd.models.transformer import Transformer
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import seeded

_INSTALL = "pip install 'transformer-lens>=4.5,<5'"


def _weight_and_bias(name: str, part: Any) -> dict[str, Tensor]:
    """A linear layer with no bias gets zeros, and a norm that is left out has no weights."""
    if isinstance(part, nn.Identity):
        return {}
    bias = part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias
    return {f"{name}.weight": part.weight, f"{name}.bias": bias}


def _token_vectors(model: Transformer) -> Tensor:
    return model.embedding.weight * model.config.embedding_factor


def lens_settings(config: ModelConfig) -> dict[str, Any]:
    """The arguments of a `TransformerBridgeConfig`."""
    return {
        "d_model": config.width,
        "d_head": config.head_width,
        "n_heads": config.heads,
        "n_layers": config.layers,
        "d_mlp": config.ffn_width,
        "n_ctx": config.max_length,
        "d_vocab": config.vocabulary,
        "act_fn": "relu" if config.bare else "gelu",
        "normalization_type": None if config.bare else "LN",
        "positional_embedding_type": "rotary" if config.position_code == "rotary" else "standard",
        "rotary_adjacent_pairs": True,
    }


def native_weights(model: Transformer) -> dict[str, Tensor]:
    """The `state_dict` of the library's `NativeModel`, once its head has a bias."""
    weights = {"tok_embed.weight": _token_vectors(model)}
    if model.config.position_code != "rotary":
        weights["pos.weight"] = model.positions
    for index, layer in enumerate(model.layers):
        parts = {"ln1": layer.norm1, "attn.o": layer.out, "ln2": layer.norm2}
        for name, part in (parts | {"mlp.fc_in": layer.up, "mlp.fc_out": layer.down}).items():
            weights |= _weight_and_bias(f"layers.{index}.{name}", part)
        for kind, stacked in _weight_and_bias("", layer.qkv).items():
            for name, third in zip("qkv", stacked.chunk(3), strict=True):
                weights[f"layers.{index}.attn.{name}{kind}"] = third
    return weights | _weight_and_bias("ln_out", model.norm) | _weight_and_bias("head", model.head)


def _as_native(model: Transformer, config: Any) -> nn.Module:
    from transformer_lens.model_bridge.sources.native import NativeModel

    native = NativeModel(config)
    native.head = nn.Linear(config.d_model, config.d_vocab)
    native.load_state_dict(native_weights(model))
    return native


def as_gpt1(model: Transformer) -> nn.Module:
    """A post-norm model as an `OpenAIGPTLMHeadModel` of transformers."""
    from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel
    from transformers.pytorch_utils import Conv1D

    config = model.config
    gpt = OpenAIGPTLMHeadModel(
        OpenAIGPTConfig(
            vocab_size=config.vocabulary,
            n_positions=config.max_length,
            n_embd=config.width,
            n_layer=config.layers,
            n_head=config.heads,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            tie_word_embeddings=False,
        )
    )
    gpt.lm_head = nn.Linear(config.width, config.vocabulary)
    weights = _weight_and_bias("lm_head", model.head)
    weights["transformer.tokens_embed.weight"] = _token_vectors(model)
    weights["transformer.positions_embed.weight"] = model.positions
    for index, (layer, block) in enumerate(zip(model.layers, gpt.transformer.h, strict=True)):
        # GPT-1's settings offer only an approximate GELU, and one feed-forward width.
        block.mlp.act = nn.GELU()
        block.mlp.c_fc = Conv1D(config.ffn_width, config.width)
        block.mlp.c_proj = Conv1D(config.width, config.ffn_width)
        parts = {"attn.c_attn": layer.qkv, "attn.c_proj": layer.out, "ln_1": layer.norm1}
        parts |= {"mlp.c_fc": layer.up, "mlp.c_proj": layer.down, "ln_2": layer.norm2}
        for name, part in parts.items():
            found = _weight_and_bias(f"transformer.h.{index}.{name}", part)
            weights |= {key: value.t() for key, value in found.items()}  # a row for each input
    gpt.load_state_dict(weights)
    return gpt.eval()


def _check_exportable(model: nn.Module) -> Transformer:
    lacking = None
    if not (isinstance(model, Transformer) and model.is_stock):
        lacking = "your own model, or one with hooks or replaced parts"
    elif model.config.position_code == "coupled":
        lacking = "coupled positions"
    elif model.config.position_code == "rotary" and model.config.architecture == "paper":
        lacking = "post-norm layers with rotary positions"
    else:
        return model
    raise InputError(
        f"TransformerLens has no architecture for {lacking}; read and edit the activations with "
        "run.trace"
    )


@torch.no_grad()
def to_transformer_lens(given: nn.Module) -> Any:
    """A `TransformerBridge` on the CPU, with its own copy of the weights."""
    model = _check_exportable(given)
    if not find_spec("transformer_lens"):
        raise InputError(f"to_transformer_lens needs one more package; run: {_INSTALL}")
    try:
        from transformer_lens import TransformerBridgeConfig
        from transformer_lens.model_bridge.sources import build_bridge_from_module
    except ImportError as error:
        raise InputError(f"this TransformerLens will not do ({error}); run: {_INSTALL}") from None

    config = TransformerBridgeConfig(**lens_settings(model.config))
    with seeded(0):  # the modules draw initial weights, which must not move the caller's generator
        if model.config.architecture == "paper":
            module, architecture = as_gpt1(model), "OpenAIGPTLMHeadModel"
        else:
            module, architecture = _as_native(model, config), "TransformerLensNative"
        return build_bridge_from_module(module, architecture, tl_config=config).eval()
