"""Rule files. ``docs/rule-files.md`` is their specification."""
