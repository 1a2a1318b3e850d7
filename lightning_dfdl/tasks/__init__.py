"""Example code that the recipes stand on. It may change between releases."""
