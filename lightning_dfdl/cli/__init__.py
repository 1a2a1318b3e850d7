"""The ``dfdl`` and ``lightning`` commands. Import torch inside commands only: ``--help`` must stay quick."""
