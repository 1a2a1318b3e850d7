"""From a data set to counterfactual batches, without Lightning: samples, records, the row index and collating."""
