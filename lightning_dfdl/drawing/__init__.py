"""The one maker of counterfactuals, for training, the audit and the command line. Nothing here imports torch."""
