"""Models that suit private training."""

from torch import nn

__all__ = ["mnist_cnn"]


def mnist_cnn() -> nn.Sequential:
    """A CNN of 26,010 parameters for 28-by-28 grey images. Noise grows with size, and tanh keeps updates small."""
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=8, stride=2, padding=3),
        nn.Tanh(),
        nn.MaxPool2d(kernel_size=2, stride=1),
        nn.Conv2d(16, 32, kernel_size=4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(kernel_size=2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )
