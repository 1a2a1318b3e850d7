"""A denoiser in front of a classifier that cannot be retrained (Salman et al., 2020)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dfdl._namespaces import Callback, EitherModule
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import as_number, checked_sigma, whole_number
from lightning_dfdl.smoothing.augmentation import Selector, pick, with_noise
from lightning_dfdl.smoothing.class_logits import ClassLogits
from lightning_dfdl.smoothing.modules import check_model


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.ReLU(inplace=True))


class _SmallUNet(nn.Module):
    """Works at a half, a quarter and an eighth of the image's side, which is cheap and sees far."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [_convolution(channels, width, 2), _convolution(width, 2 * width, 2), _convolution(2 * width, 4 * width, 2)]
        )
        self.middle = _convolution(4 * width, 4 * width)
        self.narrow = nn.ModuleList([nn.Conv2d(4 * width, 2 * width, 1), nn.Conv2d(2 * width, width, 1)])
        self.up = nn.ModuleList([_convolution(2 * width, 2 * width), _convolution(width, width)])
        self.last = nn.Sequential(nn.Conv2d(width, 4 * channels, 1), nn.PixelShuffle(2))
        self.kept = nn.Parameter(torch.zeros(()))  # the share of the input that passes straight through

    def forward(self, x: Tensor) -> Tensor:
        levels = [x]
        for down in self.down:
            levels.append(down(levels[-1]))
        z = self.middle(levels.pop())
        for narrow, up in zip(self.narrow, self.up, strict=True):
            skipped = levels.pop()
            z = up(F.interpolate(narrow(z), skipped.shape[2:]) + skipped)
        cleaned: Tensor = self.last(z)[:, :, : x.shape[2], : x.shape[3]] + self.kept * x
        return cleaned


class _Dense(nn.Module):
    def __init__(self, size: int, width: int = 256) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, size)
        )

    def forward(self, x: Tensor) -> Tensor:
        cleaned: Tensor = x + self.layers(x.reshape(len(x), -1)).view(x.shape)
        return cleaned


class _Freezer(Callback):
    """Keeps gradients out of the classifier while the denoiser trains, and hands it back as it was."""

    def __init__(self) -> None:
        self._trainable: list[nn.Parameter] = []
        self._modes: list[tuple[nn.Module, bool]] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._trainable = [weight for weight in pl_module.classifier.parameters() if weight.requires_grad]
        self._modes = [(part, part.training) for part in pl_module.classifier.modules()]
        for weight in self._trainable:
            weight.requires_grad_(False)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        for part, _mode in self._modes:
            part.training = False

    def teardown(self, *_: Any, **__: Any) -> None:
        for weight in self._trainable:
            weight.requires_grad_(True)
        for part, mode in self._modes:
            part.training = mode

    on_exception = teardown


class DenoisedClassifier(EitherModule):
    """``classifier(denoiser(x))``: certify this where the classifier was trained without noise, and must stay as it is.

    ``trainer.fit`` trains the denoiser alone, on batches of clean inputs. It adds the noise itself, and needs no
    labels. The loss is the squared error over sigma^2, plus ``agreement`` times the cross-entropy to the class that
    the classifier gives the clean input.

    Args:
        classifier: From inputs (batch, ...) to logits.
        sigma: The standard deviation of the noise that certification will add.
        denoiser: A network from inputs to inputs. Or the shape of one example, for a small built-in one: a U-Net for
            (channels, height, width), and otherwise an MLP.
        agreement: With 0, no gradient has to pass through the classifier, as a quantised one needs.
        lr: The peak of Adam's learning rate.
        inputs: The index or key of the inputs in a batch, or a function that returns them.

    Example:
        >>> model = DenoisedClassifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), 0.5, denoiser=(1, 8, 8))
        >>> model(torch.rand(4, 1, 8, 8)).shape
        torch.Size([4, 10])
    """

    def __init__(
        self,
        classifier: nn.Module,
        sigma: float,
        denoiser: nn.Module | Sequence[int],
        *,
        agreement: float = 1.0,
        lr: float = 0.003,
        inputs: Selector = 0,
    ) -> None:
        super().__init__()
        check_model(classifier)
        if not (0 <= as_number(agreement) < math.inf and 0 < as_number(lr) < math.inf):
            raise SetupError(f"agreement must be at least 0 and lr above 0, got {agreement!r} and {lr!r}.")
        if not isinstance(denoiser, nn.Module | tuple | list):
            raise SetupError(
                f"denoiser must be a network, or an example's shape such as (3, 32, 32). Got {denoiser!r}."
            )
        if not isinstance(denoiser, nn.Module):
            shape = [whole_number("Each side of denoiser", side) for side in denoiser]
            denoiser = _SmallUNet(shape[0]) if len(shape) == 3 else _Dense(math.prod(shape))
        self.denoiser, self._logits = denoiser, ClassLogits()
        self._behind = nn.ModuleList([classifier])  # as a direct child, a LightningModule would be bound to our Trainer
        self.sigma, self.agreement, self.lr, self.inputs = checked_sigma(sigma), float(agreement), float(lr), inputs

    @property
    def classifier(self) -> nn.Module:
        """The classifier that was passed in."""
        return self._behind[0]

    def forward(self, x: Tensor) -> Any:
        """Return what the classifier returns for the denoised inputs."""
        return self.classifier(self.denoiser(x))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x = pick(batch, "inputs", self.inputs)
        cleaned = self.denoiser(with_noise(x, self.sigma))
        loss = F.mse_loss(cleaned, x) / self.sigma**2
        if self.agreement:
            with torch.no_grad():
                classes = self._logits.of(self.classifier, x).argmax(dim=1)
            logits = self._logits.of(self.classifier, cleaned)
            if not logits.requires_grad:
                raise SetupError("No gradient passes through the classifier. Pass agreement=0.")
            loss = loss + self.agreement * F.cross_entropy(logits, classes)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_callbacks(self) -> Any:
        return [_Freezer()]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.denoiser.parameters(), lr=self.lr)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return optimizer
        # Up over the first tenth of the run, then down to 0.
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(min(10 * (step + 1), steps - step), 0) / steps
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}
