"""``python -m lightning_dfdl.cli``, the spelling that torchrun's ``-m`` needs."""

from lightning_dfdl.cli.main import main

if __name__ == "__main__":
    main()
