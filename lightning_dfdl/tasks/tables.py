"""The first home of ``Table``, for programs that import it from here."""

from lightning_dfdl.tables import Table

__all__ = ["Table"]
