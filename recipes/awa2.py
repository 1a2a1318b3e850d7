"""Certify an animal classifier that knows attributes and a class hierarchy (CARD).

Trains a main predictor for 28 groups of animals, and knowledge predictors for 85 attributes and 50 species. Then it
fits the paper's four clause sets on pseudo-data, and certifies them and the main predictor in one pass.

It needs the images of Animals with Attributes 2. It has been run only on a small generated folder in their layout.
"""

from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.tasks import recipe


def main(
    data: Annotated[Path | None, typer.Option(help="The Animals_with_Attributes2 folder.", envvar="DFDL_DATA")] = None,
    sigma: Annotated[float, typer.Option(help="Noise level, for pixels from 0 to 1.")] = 0.5,
    n: Annotated[int, typer.Option("--n", "--samples", help="Noisy copies of each test image.")] = 10_000,
    radii: Annotated[str, typer.Option(help="Stop each image once these radii are decided: 0,0.5,1")] = "",
    backbone: Annotated[str, typer.Option(help="A torchvision classification model.")] = "resnet50",
    pretrained: Annotated[bool, typer.Option(help="Start from ImageNet weights, which are downloaded.")] = True,
    separate: Annotated[bool, typer.Option("--separate", help="A network a predicate, as in the paper.")] = False,
    size: Annotated[int, typer.Option(help="Images are resized to this many pixels a side.", min=32)] = 224,
    epochs: Annotated[int, typer.Option(help="Training epochs of each predictor.", min=1)] = 10,
    batch_size: Annotated[int, typer.Option(help="Images a device, in training and certification.", min=2)] = 100,
    workers: Annotated[int, typer.Option(help="Processes that load images.", min=0)] = 4,
    out: recipe.Out = Path("runs/awa2"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train under noise, fit the clause weights, and certify."""
    import torch
    from torch.utils.data import DataLoader

    from lightning_dfdl import card, cluster_trainer, smoothing
    from lightning_dfdl.tasks import certified_runs as runs
    from lightning_dfdl.tasks.animals import images
    from lightning_dfdl.tasks.animals.knowledge import FULL, PARENTS, Knowledge
    from lightning_dfdl.tasks.animals.predictors import Zoo

    folder, options = images.find_folder(data), recipe.trainer_options(accelerator, devices)
    most, rows_per_class, n0 = None, 10_000, 100
    if quick:
        backbone, pretrained, size, epochs, workers = "shufflenet_v2_x0_5", False, 32, 1, 0
        most, rows_per_class, n, n0 = 4, 100, min(n, 40), 10
    asked = runs.checked_radii(radii, sigma, n)

    # 1. The data, and the knowledge: each animal's attributes and group, as four sets of clauses.
    knowledge = Knowledge.read(folder)
    clause_sets = knowledge.clause_sets()
    train, val, test = images.split(folder, knowledge.animals, knowledge.parents, size, seed, most=most)

    # 2. The predictors. Each is a torchvision network, fitted with GaussianNoiseCallback(sigma): the noise that
    #    certification will add. A second run loads them from --out.
    settings = {"data": str(folder.resolve()), "images": len(train), "sigma": sigma, "backbone": backbone}
    settings |= {"pretrained": pretrained, "size": size, "epochs": epochs, "batch_size": batch_size, "seed": seed}
    kept = out / f"predictors-{runs.run_name(settings)}"
    zoo = Zoo(train, sigma, backbone, pretrained, epochs, batch_size, workers, kept, seed, options)
    own = card.main_clauses(PARENTS)
    others = [name for name in clause_sets[FULL].predicates if name not in own.predicates]
    main_predictor = zoo.main(own.predicates, knowledge.parents)
    predictors = [main_predictor, *(zoo.separate if separate else zoo.shared)(others, knowledge.truth(others))]
    reasoners = {name: card.CARDReasoner(clauses) for name, clauses in clause_sets.items()}
    baselines = {"main predictor": card.CARDReasoner(own), "all weights 1": card.CARDReasoner(clause_sets[FULL])}
    pipeline = card.CARDPipeline(predictors, baselines | reasoners)

    # 3. The weights, from simulated animals whose confidences imitate the predictors on noisy validation images.
    #    runs.fit is Trainer(...).fit(reasoner, pseudo_data), and keeps the result.
    trainer = cluster_trainer(**options)
    loader = DataLoader(val.labelled(torch.arange(len(knowledge.animals))), batch_size, num_workers=workers)
    pipeline.to(trainer.strategy.root_device)
    s, animals = pipeline.noisy_confidences(loader, sigma, pipeline.predicates, seed=seed).tensors
    pipeline.cpu()
    for name, clauses in clause_sets.items():
        truth, columns = knowledge.truth(clauses.predicates), list(map(pipeline.predicates.index, clauses.predicates))
        fitted = card.ConfidenceModel.fit(clauses.predicates, s[:, columns], truth[animals], groups=pipeline.groups)
        pseudo_data = card.PseudoDataModule(
            clauses, fitted, truth=(truth, knowledge.parents), rows_per_class=rows_per_class, seed=seed
        )
        weights = kept / f"{name}-{'separate' if separate else 'shared'}-{rows_per_class}.pt"
        runs.fit(reasoners[name], pseudo_data, weights, max_epochs=10, **options)

    # 4. The certificates.
    settings |= {"separate": separate, "n": n, "radii": asked, "quick": quick}
    rows = runs.rows_path(out, pipeline, settings)
    results = smoothing.certify(
        pipeline, test, sigma, n, n0, radii=asked, batch_size=batch_size, seed=seed, out=rows, trainer=trainer
    )
    title = f"Certified accuracy on {len(test)} test images from {folder}, sigma {sigma:g}"
    runs.report(out, title, smoothing.summarize(results), results, reasoners, settings)


if __name__ == "__main__":
    recipe.run(main)
