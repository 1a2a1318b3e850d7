"""A tagger with padding, a small U-Net, and their rule loss written by hand, position by position."""

import lightning.pytorch as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dfdl import Never, Rule, RuleSet
from lightning_dfdl.rules import Always, Edited
from tests.training.world import ALPHA, BETA, sgd

TAGS, PAD, PARIS = ["O", "place", "person"], 0, 9


def sentences(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    made = []
    for row in range(count):
        length = 2 + (row * 5) % 6
        tags = torch.randint(3, (length,), generator=generator)
        tags[-1] = -100 if row % 3 == 0 else tags[-1]
        made.append((torch.randint(1, 10, (length,), generator=generator), tags))
    return made


def padded(samples, side="right", ignored=-100):
    tokens, tags = zip(*samples, strict=True)
    return [
        pad_sequence(tokens, batch_first=True, padding_value=PAD, padding_side=side),
        pad_sequence(tags, batch_first=True, padding_value=ignored, padding_side=side),
    ]


def tagged(count=16, batch_size=4, collate_fn=padded, **options):
    return DataLoader(sentences(count), batch_size=batch_size, collate_fn=collate_fn, **options)


def with_paris(tokens, rng, tags):
    """The first word becomes a name of two tokens."""
    return Edited(torch.cat([torch.tensor([PARIS] * 2), tokens[1:]]), torch.cat([torch.tensor([1, 1]), tags[1:]]))


PLACES = RuleSet([Rule("paris", lambda x: PARIS in x, "place", with_paris, where=lambda x: x == PARIS)], TAGS)


class Tagger(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.context = nn.Embedding(10, 8, padding_idx=PAD), nn.Conv1d(8, 8, 3, padding=1)
        self.out = nn.Linear(8, width)

    def trunk(self, tokens):
        return self.context(self.words(tokens).transpose(1, 2)).tanh().transpose(1, 2)

    def forward(self, tokens):
        return self.out(self.trunk(tokens))


class Tagging(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = Tagger() if net is None else net

    def forward(self, x):
        return self.net(x)

    def loss(self, outputs, targets):
        return tagging_loss(outputs, targets)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self.net)


def tagging_loss(logits, tags):
    """Divided by the rows, so that two ranks compute what one does."""
    return F.cross_entropy(logits.transpose(1, 2), tags, reduction="sum") / len(tags) / 4


def mean_of_rows(costs, masks):
    return sum(cost[mask].mean() for cost, mask in zip(costs, masks, strict=True) if mask.any()) / len(masks)


def concept_cost(head, features, targets):
    log_p = head(features).log_softmax(dim=-1)
    known = (targets >= 0) & (targets < 3)
    return mean_of_rows(-log_p.gather(-1, (targets * known)[..., None])[..., 0], known)


def tagger_by_hand(net, head, tokens, tags, side="right"):
    real = [(x[x != PAD], y[x != PAD]) for x, y in zip(tokens, tags, strict=True)]
    edits = [with_paris(x, None, y) for x, y in real]
    made, made_tags = padded([(edit.record, edit.target) for edit in edits], side)
    features, covered = net.trunk(made), (made == PARIS) & (made_tags != -100)
    rule = sum(mean_of_rows(-last(features).log_softmax(dim=-1)[..., 1], covered) for last in (head, net.out))
    concept = concept_cost(head, net.trunk(tokens), tags)
    return (1 - ALPHA) * tagging_loss(net(tokens), tags) + ALPHA * (BETA * concept + (1 - BETA) * rule)


CLASSES = ["sky", "road", "grass"]


def images(count=8, size=(8, 6), batch_size=4, **options):
    generator = torch.Generator().manual_seed(0)
    pixels, masks = (
        torch.randn(count, 2, *size, generator=generator),
        torch.randint(3, (count, *size), generator=generator),
    )
    masks[:, 0, :2] = 255
    return DataLoader(list(zip(pixels, masks, strict=True)), batch_size=batch_size, **options)


def upper_half(image):
    return (torch.arange(image.shape[1]) < image.shape[1] // 2)[:, None].expand(image.shape[1:])


def darker(image, rng):
    return image - 0.5


HORIZON = RuleSet([Rule("horizon", Always(), Never("road"), darker, where=upper_half)], CLASSES)


class UNet(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        torch.manual_seed(1)
        self.down, self.middle = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 6, 3, stride=2, padding=1)
        self.up, self.out = nn.ConvTranspose2d(6, 4, 2, stride=2), nn.Conv2d(8, classes, 1)

    def trunk(self, x):
        skip = self.down(x).tanh()
        return torch.cat([skip, self.up(self.middle(skip).tanh()).tanh()], dim=1)

    def forward(self, x):
        return self.out(self.trunk(x))


class Segmenting(Tagging):
    def __init__(self, net=None):
        super().__init__(UNet() if net is None else net)

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets, ignore_index=255)


def unet_by_hand(net, head, pixels, masks):
    features, covered = net.trunk(pixels - 0.5), upper_half(pixels[0]).expand_as(masks)
    both = head(features.movedim(1, -1)), net.out(features).movedim(1, -1)
    rule = sum(mean_of_rows(-(1 - logits.softmax(dim=-1)[..., 1]).log(), covered) for logits in both)
    concept = concept_cost(head, net.trunk(pixels).movedim(1, -1), masks)
    task = F.cross_entropy(net(pixels), masks, ignore_index=255)
    return (1 - ALPHA) * task + ALPHA * (BETA * concept + (1 - BETA) * rule)
