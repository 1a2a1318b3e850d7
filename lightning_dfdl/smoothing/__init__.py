"""Randomized smoothing: training under noise, the smoothed classifier, and its certificates."""

from lightning_dfdl.smoothing.augmentation import GaussianNoiseCallback
from lightning_dfdl.smoothing.certificates import Certificates, plot_certificates, summarize
from lightning_dfdl.smoothing.certification import certify
from lightning_dfdl.smoothing.classifier import SmoothedClassifier
from lightning_dfdl.smoothing.deletion import Deletion
from lightning_dfdl.smoothing.deletion_training import DeletionCallback
from lightning_dfdl.smoothing.denoiser import DenoisedClassifier
from lightning_dfdl.smoothing.robust_training import ConsistencyCallback, SmoothAdvCallback
from lightning_dfdl.smoothing.statistics import ABSTAIN

__all__ = [
    "ABSTAIN",
    "Certificates",
    "ConsistencyCallback",
    "Deletion",
    "DeletionCallback",
    "DenoisedClassifier",
    "GaussianNoiseCallback",
    "SmoothAdvCallback",
    "SmoothedClassifier",
    "certify",
    "plot_certificates",
    "summarize",
]
