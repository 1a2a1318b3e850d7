"""Medication recommendation (section 4.3 of the DFDL paper). Research software, and no medical advice."""
