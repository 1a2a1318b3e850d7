"""The names under which the plain networks are reported."""

MAIN, LETTER_NETWORK = "main predictor", "letter network"
