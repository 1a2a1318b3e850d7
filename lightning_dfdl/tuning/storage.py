"""Opening an Optuna study from a file's name, a URL or a storage."""

import os
import re
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from lightning_dfdl.errors import DataError

_MEMORY = re.compile(r":memory:|sqlite(\+\w+)?://(/?|/(file:)?:memory:(\?.*)?|/file:.*[?&]mode=memory(&.*)?)")


def open_study(storage: Any, name: str, **options: Any) -> optuna.Study:
    """Open or create a study. A plain path means an SQLite file."""
    try:
        return optuna.create_study(storage=as_storage(storage), study_name=name, load_if_exists=True, **options)
    except Exception as error:  # SQLAlchemy, Alembic and Optuna each have their own
        raise DataError(
            f"Cannot open the study in {storage}: {str(error).splitlines()[0]}. Name another file."
        ) from error


def as_storage(storage: Any) -> Any:
    """Return what Optuna takes. A file's name stays out of the URL, where ``?``, ``%`` and ``{`` have meanings."""
    if in_memory(storage):
        return None  # Optuna's own store, since SQLite's is another empty one for each thread
    path = sqlite_path(storage)
    if path is None:
        return storage
    if str(storage).startswith("sqlite:///"):
        return f"sqlite:///{path}"
    connect = partial(sqlite3.connect, path, check_same_thread=False)
    return optuna.storages.RDBStorage("sqlite:///study", engine_kwargs={"creator": connect})


def in_memory(storage: Any) -> bool:
    """Tell whether a storage is none, or one of SQLite's spellings of a database without a file."""
    return storage is None or (isinstance(storage, str) and _MEMORY.fullmatch(storage) is not None)


def sqlite_path(storage: Any) -> Path | None:
    """Return the file behind a storage, if it is one."""
    name = os.fspath(storage) if isinstance(storage, str | os.PathLike) else None
    if name is None or in_memory(storage) or ("://" in name and not name.startswith("sqlite:///")):
        return None
    return Path(name.removeprefix("sqlite:///")).expanduser().resolve()
