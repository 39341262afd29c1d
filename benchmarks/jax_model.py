"""The paper's model in JAX, with the loss, its gradient and the optimiser in one `jit`."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from grokadd.models.transformer import Transformer
from grokadd.runs.trainer import Trainer
from grokadd.training.optimizer import BETA1, EPSILON, ITERATIONS, QUINTIC, SMALLEST_NORM

Array = Any
Arrays = dict[str, Array]


def _orthogonalise(x: Array) -> Array:
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    a, b, c = QUINTIC
    x = x / jnp.maximum(jnp.linalg.norm(x, axis=(1, 2), keepdims=True), SMALLEST_NORM)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class JaxSteps:
    """Takes the steps of a new `trainer`, from its weights."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.recipe = trainer, trainer.plan.optimizer
        self.model, optimizer = cast(Transformer, trainer.model), trainer.optimizer
        weights = {name: jnp.array(p.detach().numpy()) for name, p in optimizer.named.items()}
        momenta = {name: jnp.zeros(group.momentum.shape) for name, group in optimizer.muon.items()}
        means, squares = (
            {name: jnp.zeros_like(weights[name]) for name in optimizer.lr_factors} for _ in range(2)
        )
        self.state = (weights, momenta, means, squares)
        self._step = jax.jit(self._update, donate_argnums=0)

    def _loss(self, weights: Arrays, tokens: Array, scored: Array, key: Array) -> Array:
        config, (batch, length) = self.model.config, scored.shape

        def linear(x: Array, name: str) -> Array:
            return x @ weights[name + ".weight"].T + weights[name + ".bias"]

        def norm(x: Array, name: str) -> Array:
            unit = jax.nn.standardize(x, epsilon=1e-5)
            return unit * weights[name + ".weight"] + weights[name + ".bias"]

        keys = iter(jax.random.split(key, 4 * config.layers))

        def drop(x: Array) -> Array:
            if not config.dropout:
                return x
            kept = jax.random.bernoulli(next(keys), 1 - config.dropout, x.shape)
            return x * kept / (1 - config.dropout)

        def attend(q: Array, k: Array, v: Array) -> Array:
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / config.head_width**0.5
            pattern = jax.nn.softmax(scores, where=np.tri(length, dtype=bool))
            return jnp.einsum("bhqk,bkhd->bqhd", drop(pattern), v)

        x = config.embedding_factor * weights["embedding.weight"][tokens[:, :-1]]
        x = (x + self.model.positions[:length].numpy()).reshape(batch * length, -1)
        for layer in (f"layers.{index}." for index in range(config.layers)):
            qkv = linear(x, layer + "qkv").reshape(batch, length, 3, config.heads, -1)
            mixed = attend(*jnp.unstack(qkv, axis=2)).reshape(x.shape)
            x = norm(x + drop(linear(mixed, layer + "out")), layer + "norm1")
            hidden = drop(jax.nn.gelu(linear(x, layer + "up"), approximate=False))
            x = norm(x + drop(linear(hidden, layer + "down")), layer + "norm2")
        log_chances = jax.nn.log_softmax(linear(x, "head")).reshape(batch, length, -1)
        true = jnp.take_along_axis(log_chances, tokens[:, 1:, None], axis=2)[..., 0]
        return -(true * scored).sum() / scored.sum()

    def _update(
        self, state: tuple[Arrays, ...], tokens: Array, scored: Array, lr: Array, count: Array
    ) -> tuple[tuple[Arrays, ...], Array]:
        recipe, (weights, momenta, means, squares) = self.recipe, map(dict, state)
        key = jax.random.key(count.astype(int), impl="rbg")  # its fastest generator
        loss, gradients = jax.value_and_grad(self._loss)(weights, tokens, scored, key)
        norm = jnp.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        clipping = jnp.minimum(1, recipe.clip / (norm + 1e-6))
        for kind, momentum in momenta.items():
            names = [f"layers.{index}.{kind}.weight" for index in range(self.model.config.layers)]
            gradient = clipping * jnp.stack([gradients[n] for n in names]).reshape(momentum.shape)
            momenta[kind] = momentum + (1 - recipe.momentum) * (gradient - momentum)
            update = _orthogonalise(gradient + recipe.momentum * (momenta[kind] - gradient))
            update *= max(1, update.shape[1] / update.shape[2]) ** 0.5
            for name, own in zip(
                names, update.reshape(len(names), -1, update.shape[2]), strict=True
            ):
                weights[name] -= lr * (own + recipe.weight_decay * weights[name])
        for name, factor in self.trainer.optimizer.lr_factors.items():
            gradient = clipping * gradients[name]
            means[name] += (1 - BETA1) * (gradient - means[name])
            squares[name] += (1 - recipe.beta2) * (gradient**2 - squares[name])
            scale = jnp.sqrt(squares[name] / (1 - recipe.beta2**count)) + EPSILON
            update = means[name] / (1 - BETA1**count) / scale
            weights[name] -= lr * factor * (update + recipe.weight_decay * weights[name])
        return (weights, momenta, means, squares), loss

    def train_block(self) -> float:
        losses, progress = [], self.trainer.progress
        for step in self.trainer.next_steps():
            progress.step += 1
            inputs = (
                step.batch.tokens,
                step.batch.scored_mask(),
                step.lr,
                np.float32(progress.step),
            )
            self.state, loss = self._step(self.state, *inputs)
            losses.append(loss)
        return sum(map(float, losses))
