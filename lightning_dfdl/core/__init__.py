"""Rules on tensors, without Lightning: reading a model, the counterfactual batch, the loss and the metric."""
