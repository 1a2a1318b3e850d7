"""Any model as a function from a frame to scores in the labels' order."""
