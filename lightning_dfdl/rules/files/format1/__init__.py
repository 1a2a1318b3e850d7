"""Format 1: one plain matcher a row, under ``field``, ``match`` and ``value``. A soft rule takes several rows."""
