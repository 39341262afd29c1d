"""`run.to_transformer_lens`. Only the last test needs that library, which CI lacks."""

import pytest
import torch
from own_code import Larger, Recurrent
from support import FIXTURES
from torch.nn import functional

import grokadd as ga
from grokadd.models.config import ModelConfig
from grokadd.models.export import as_gpt1, lens_settings, native_weights, to_transformer_lens
from grokadd.models.transformer import build_model

TOKENS = torch.randint(13, (5, 7), generator=torch.Generator().manual_seed(0))
SIZES = {"vocabulary": 13, "max_length": 9, "width": 16, "layers": 2, "heads": 2, "ffn": 24}
NATIVE = [(a, p) for a in ("prenorm", "bare") for p in ("learned", "sinusoidal", "none", "rotary")]
POST_NORM = [("paper", "sinusoidal"), ("paper", "learned")]


def random_model(architecture, positions):
    """No weight is left at zero or one, where a mix-up would not show."""
    chosen = {"architecture": architecture, "positions": positions, "embedding_scale": "tutorial"}
    model, rng = build_model(ModelConfig(**SIZES, **chosen, dropout=0.1)), torch.Generator()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=rng)
    return model.eval()


def assert_same_logits(found, model):
    torch.testing.assert_close(found, model(TOKENS), rtol=1e-4, atol=1e-4)


def native_logits(settings, weights):
    """What that library's native model computes. It uses up `weights`."""
    width = settings["d_head"]

    def linear(name, x):
        return x @ weights.pop(f"{name}.weight").T + weights.pop(f"{name}.bias")

    def norm(name, x):
        if settings["normalization_type"] is None:
            return x
        scale, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")
        return functional.layer_norm(x, [settings["d_model"]], scale, bias)

    def turned(x):
        angles = torch.arange(7)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    rotary = settings["positional_embedding_type"] == "rotary"
    x = weights.pop("tok_embed.weight")[TOKENS] + (0 if rotary else weights.pop("pos.weight")[:7])
    for at in (f"layers.{index}" for index in range(settings["n_layers"])):
        read = norm(f"{at}.ln1", x)
        q, k, v = (
            linear(f"{at}.attn.{n}", read).view(5, 7, -1, width).swapaxes(1, 2) for n in "qkv"
        )
        q, k = (turned(q), turned(k)) if rotary else (q, k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{at}.attn.o", mixed.swapaxes(1, 2).flatten(2))
        hidden = linear(f"{at}.mlp.fc_in", norm(f"{at}.ln2", x))
        x = x + linear(f"{at}.mlp.fc_out", getattr(functional, settings["act_fn"])(hidden))
    return linear("head", norm("ln_out", x))


@pytest.mark.parametrize(("architecture", "positions"), NATIVE)
def test_the_native_weights_give_our_logits_by_a_plain_formula(architecture, positions):
    model = random_model(architecture, positions)
    weights = native_weights(model)
    assert_same_logits(native_logits(lens_settings(model.config), weights), model)
    assert not weights


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "positions"), POST_NORM)
def test_the_papers_layers_give_our_logits_as_gpt1(architecture, positions):
    model = random_model(architecture, positions)
    assert_same_logits(as_gpt1(model)(TOKENS).logits, model)


def test_what_the_library_lacks_is_named_and_so_is_the_library(monkeypatch):
    hooked = random_model("prenorm", "learned")
    hooked.hook_embed.register_forward_hook(lambda *_: None)
    for model, words in [
        (random_model("prenorm", "coupled"), "coupled positions"),
        (random_model("paper", "rotary"), "post-norm layers with rotary"),
        (Recurrent(Larger()), "your own model"),
        (hooked, "with hooks"),
    ]:
        with pytest.raises(ga.InputError, match=f"{words}.*run.trace"):
            to_transformer_lens(model)
    monkeypatch.setattr("grokadd.models.export.find_spec", lambda _: None)
    with pytest.raises(ga.InputError, match="pip install 'transformer-lens"):
        ga.load_run(FIXTURES / "format-1/addition").to_transformer_lens()


@pytest.mark.slow
def test_the_library_gives_our_logits_and_activations_from_its_own_copy():
    pytest.importorskip("transformer_lens")
    silence = {"blocks.0.attn.hook_z": lambda z, hook=None: z * 0}
    for model in (random_model(*case) for case in NATIVE + POST_NORM):
        state = torch.get_rng_state()
        bridge, trace = to_transformer_lens(model), ga.trace_model(model, TOKENS)
        assert torch.equal(state, torch.get_rng_state())
        logits, cache = bridge.run_with_cache(TOKENS)
        assert_same_logits(logits, model)
        for name in ("attn.hook_pattern", "hook_resid_mid", "mlp.hook_post", "hook_resid_post"):
            found, expected = (each[f"blocks.1.{name}"] for each in (cache, trace))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        edited = bridge.run_with_hooks(TOKENS, fwd_hooks=list(silence.items()))
        expected = ga.trace_model(model, TOKENS, silence).logits
        torch.testing.assert_close(edited, expected, rtol=1e-4, atol=1e-4)
        for weight in bridge.parameters():
            weight.data.zero_()
        assert_same_logits(logits, model)
    for name, problem in (("format-1/addition", "123+45=168"), ("tasks/modular", "3/4")):
        run = ga.load_run(FIXTURES / name)
        tokens = run.encode([problem])
        found = run.to_transformer_lens()(tokens)
        torch.testing.assert_close(found, run.model(tokens), rtol=1e-4, atol=1e-4)
