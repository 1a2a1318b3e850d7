"""Toxicity detection with a word-list rule (section 4.5 of the DFDL paper)."""
