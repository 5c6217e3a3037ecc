"""What the notebooks import. Learners keep edited copies, so these names stay."""

from .data import bursts, digits, gratings, marked_patches, shapes, sphere
from .exercises import check, hints
from .gradients import gradient_error
from .plots import plot_clouds, plot_curves, plot_images
from .predictions import predict
from .processes import torchrun
from .session import fails, progress, setup

__all__ = [
    "bursts",
    "check",
    "digits",
    "fails",
    "gradient_error",
    "gratings",
    "hints",
    "marked_patches",
    "plot_clouds",
    "plot_curves",
    "plot_images",
    "predict",
    "progress",
    "setup",
    "shapes",
    "sphere",
    "torchrun",
]
