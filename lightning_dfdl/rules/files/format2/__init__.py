"""Format 2: one row a rule, whose ``when`` and ``then`` are short sentences."""
