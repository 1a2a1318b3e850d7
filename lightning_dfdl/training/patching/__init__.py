"""All that reaches into Lightning: wrapping the steps, replaying them, and standing in for the data module."""
