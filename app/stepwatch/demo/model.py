"""A small network and its data, in NumPy: telling ten noisy, overlapping classes apart."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

FEATURES, HIDDEN, CLASSES = 64, 192, 10
_CLUSTERS_PER_CLASS = 24
_SHAPES = ((FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,))
PARAMETERS = sum(int(np.prod(shape)) for shape in _SHAPES)


def make_data(size: int, seed: int) -> tuple[Floats, Labels]:
    """Every seed draws from the same classes."""
    centres = np.random.default_rng(0).normal(size=(CLASSES * _CLUSTERS_PER_CLASS, FEATURES))
    random = np.random.default_rng([1, seed])
    clusters = random.integers(len(centres), size=size)
    inputs = 0.75 * centres[clusters] + random.normal(size=(size, FEATURES))
    return inputs.astype(np.float32), clusters % CLASSES


@dataclass(frozen=True)
class Activations:
    inputs: Floats
    hidden: Floats
    probabilities: Floats


class Network:
    """One hidden layer, trained with Adam. All weights lie in one vector, and so do their gradients."""

    def __init__(self, seed: int) -> None:
        self._weights = np.zeros(PARAMETERS, np.float32)
        self._layers = _split(self._weights)
        random = np.random.default_rng(seed)
        for matrix in self._layers[::2]:
            matrix[:] = random.normal(size=matrix.shape) / np.sqrt(2 * len(matrix))
        self._mean, self._square = np.zeros((2, PARAMETERS), np.float32)
        self._updates = 0

    def forward(self, inputs: Floats, labels: Labels) -> tuple[float, Activations]:
        """The cross-entropy, and what the backward pass needs."""
        first, first_bias, second, second_bias = self._layers
        hidden = np.maximum(inputs @ first + first_bias, 0)
        logits = hidden @ second + second_bias
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        loss = -float(logits[np.arange(len(labels)), labels].mean())
        return loss, Activations(inputs, hidden, np.exp(logits))

    def backward(self, seen: Activations, labels: Labels) -> Floats:
        error = seen.probabilities / len(labels)
        error[np.arange(len(labels)), labels] -= 1 / len(labels)
        inner = (error @ self._layers[2].T) * (seen.hidden > 0)
        parts = (seen.inputs.T @ inner, inner.sum(axis=0), seen.hidden.T @ error, error.sum(axis=0))
        return np.concatenate([part.ravel() for part in parts])

    def update(self, gradient: Floats, learning_rate: float) -> None:
        self._updates += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient**2 - self._square)
        spread = np.sqrt(self._square / (1 - 0.999**self._updates)) + 1e-8
        self._weights -= learning_rate * self._mean / (1 - 0.9**self._updates) / spread


def _split(vector: Floats) -> list[Floats]:
    ends = np.cumsum([int(np.prod(shape)) for shape in _SHAPES])
    return [part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), _SHAPES, strict=True)]
