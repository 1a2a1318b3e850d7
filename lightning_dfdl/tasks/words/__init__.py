"""Five-letter words from images of their letters: data, predictors, and the reasoners to compare."""
