"""Certify a word reader that knows how its 50 words are spelt (CARD).

Trains a word network and a letter network under noise, fits the clause weights on pseudo-data, and certifies the
main predictor and the reasoners in one pass, at word level and at character level.

--data takes Word50's word50.mat, or the handwritten letters. Without it, the recipe renders a stand-in.
"""

from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.tasks import recipe


def main(
    data: Annotated[
        Path | None, typer.Option(help="word50.mat, the handwritten letters, or their folder.", envvar="DFDL_DATA")
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="Noise level. By default 0.25; for 16 x 8 letters, 1.")] = None,
    n: Annotated[int, typer.Option("--n", "--samples", help="Noisy copies a word. The paper takes 100000.")] = 1000,
    radii: Annotated[str, typer.Option(help="Stop each word once these radii are decided: 0,0.25,0.5")] = "",
    sween: Annotated[int, typer.Option(help="Also certify a SWEEN of this many main predictors.", min=0)] = 0,
    epochs: Annotated[int, typer.Option(help="Passes over the training words.", min=1)] = 40,
    width: Annotated[int, typer.Option(help="Hidden units in each layer. The paper's MLPs have 512.", min=1)] = 256,
    out: recipe.Out = Path("runs/word50"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train under noise, fit the clause weights, and certify."""
    from lightning_dfdl import card, cluster_trainer, smoothing
    from lightning_dfdl.tasks import certified_runs as runs
    from lightning_dfdl.tasks.words import contest, stand_in, training
    from lightning_dfdl.tasks.words import data as sources
    from lightning_dfdl.tasks.words.contest import MAIN

    options = recipe.trainer_options(accelerator, devices)

    # 1. The data: images of five letters each, labelled with their word.
    sizes, rows_per_class = sources.Sizes(), 10_000
    if quick:
        sizes, rows_per_class, epochs, n = sources.Sizes(40, 4, 1), 100, min(epochs, 8), min(n, 200)
    words = stand_in.render_stand_in(sizes, seed) if data is None else sources.load(data, sizes, seed)
    if sigma is None:
        sigma = 0.25 if words.test.images.shape[-1] == 28 else 1.0
    asked = runs.checked_radii(radii, sigma, n)

    # 2. The predictors. Each is an ordinary module, fitted with GaussianNoiseCallback(sigma): the noise that
    #    certification will add. A second run loads them from --out.
    workshop = training.Workshop(words, sigma, width, epochs, seed=seed, options=options, out=out)
    members = [workshop.word_network(member) for member in range(max(sween, 1))]
    predictors = workshop.predictors(members[0], workshop.letter_network())
    ensembles = {f"SWEEN of {sween}": workshop.ensemble(members)} if sween else {}

    # 3. The knowledge: a word implies one or two of its letters, and three or four of them imply the word.
    clauses = card.main_clauses(words.words) + card.word_clauses(words.words)
    reasoners = {
        "all weights 1": card.CARDReasoner(clauses),
        "pseudo-trained": card.CARDReasoner(clauses),
        "log costs pseudo-trained": card.CARDReasoner(clauses.replace(cost="log")),
    }
    pipeline = card.CARDPipeline(predictors, reasoners)

    # 4. The weights, from simulated confidences that imitate the predictors on noisy validation words.
    #    runs.fit is Trainer(...).fit(reasoner, pseudo_data), and keeps the result.
    s, labels = pipeline.noisy_confidences([words.val], sigma, clauses.predicates, copies=20, seed=seed).tensors
    confidences = card.ConfidenceModel.fit(clauses.predicates, s, words.truth[labels], groups=pipeline.groups)
    for name in ("pseudo-trained", "log costs pseudo-trained"):
        pseudo_data = card.PseudoDataModule(clauses, confidences, rows_per_class=rows_per_class, seed=seed)
        runs.fit(reasoners[name], pseudo_data, workshop.kept(name), max_epochs=10, **options)

    # 5. The certificates: every method, and each letter of its word, on the same noisy copies.
    settings = {"data": words.name, "sigma": sigma, "n": n, "radii": asked, "epochs": epochs, "width": width}
    settings |= {"sween": sween, "seed": seed, "quick": quick}
    model = contest.Contest([pipeline], ensembles, words.spelling, by_letter=[MAIN, *ensembles, *reasoners])
    rows, trainer = runs.rows_path(out, model, settings), cluster_trainer(**options)
    results = smoothing.certify(
        model, model.examples(words.test), sigma, n, radii=asked, seed=seed, out=rows, trainer=trainer
    )

    title = f"Certified accuracy on {len(words.test.labels)} test examples of {words.name}, sigma {sigma:g}"
    curves = {name: results[name] for name in (MAIN, *ensembles, *reasoners)}
    runs.report(out, title, contest.by_level(smoothing.summarize(results)), curves, reasoners, settings)


if __name__ == "__main__":
    recipe.run(main)
