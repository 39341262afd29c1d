"""The hook points hold what TransformerLens's names promise, and editing one has its effect."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from grokadd.models.config import ModelConfig
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.transformer import build_model

CONFIG = ModelConfig(vocabulary=11, max_length=6, width=12, layers=2, heads=3, ffn=7)
TOKENS = torch.arange(10).reshape(2, 5)


@pytest.fixture(params=["paper", "prenorm"])
def model(request):
    model = build_model(replace(CONFIG, architecture=request.param)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def test_hook_points_hold_the_activations_that_they_name(model):
    plain, seen = model(TOKENS), {}
    for name, point in model.hook_points().items():
        assert model.get_submodule(name) is point
        point.register_forward_hook(lambda _, __, value, name=name: seen.update({name: value}))
    torch.testing.assert_close(model(TOKENS), plain)
    assert len(seen) == 2 + 2 * 13
    stream = seen["hook_embed"] + seen["hook_pos_embed"]
    for index, layer in enumerate(model.layers):
        at = {name.split("hook_")[1]: seen[name] for name in seen if f"blocks.{index}." in name}
        assert (at["q"].shape, at["pre"].shape) == ((2, 5, 3, 4), (2, 5, 7))
        scores = torch.einsum("bqhd,bkhd->bhqk", at["q"], at["k"]) / 2
        first, second = (torch.clone,) * 2 if layer.prenorm else (layer.norm1, layer.norm2)
        expected = {
            "resid_pre": stream,
            "attn_scores": scores + torch.full((5, 5), -torch.inf).triu(1),
            "pattern": at["attn_scores"].softmax(-1),
            "z": torch.einsum("bhqk,bkhd->bqhd", at["pattern"], at["v"]),
            "attn_out": layer.out(at["z"].flatten(2)),
            "resid_mid": first(stream + at["attn_out"]),
            "post": functional.gelu(at["pre"]),
            "mlp_out": layer.down(at["post"]),
            "resid_post": second(at["resid_mid"] + at["mlp_out"]),
        }
        torch.testing.assert_close({name: at[name] for name in expected}, expected)
        stream = at["resid_post"]


def test_an_edit_in_place_changes_the_logits_and_not_the_weights(model):
    plain = model(TOKENS)
    for name, point in model.hook_points().items():
        with point.register_forward_hook(lambda _, __, value: value.zero_()):
            assert not torch.allclose(model(TOKENS), plain), name
        assert torch.equal(model(TOKENS), plain), name


def test_fast_paths_are_left_only_for_a_hook_that_needs_it(model, monkeypatch):
    calls, fast = [], functional.scaled_dot_product_attention
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fast(*a, **k)
    )
    model.blocks[0].attn.hook_z.register_forward_hook(lambda *_: None)
    model.blocks[1].attn.hook_pattern.register_forward_hook(lambda *_: None)
    model(TOKENS)
    assert len(calls) == 1
    with open_engine(model, 1) as engine:
        assert isinstance(engine, TorchEngine)
