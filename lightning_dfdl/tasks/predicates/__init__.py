"""Synthetic predicates over [-1, 1] x [-1, 1] (section 4.2 of the DFDL paper)."""
