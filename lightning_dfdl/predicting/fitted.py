"""What a fitted object of scikit-learn, XGBoost or LightGBM takes, and what its outputs are."""

import json
from typing import Any

import narwhals as nw

from lightning_dfdl.errors import DataError, suggest
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.records import TEXT

_GIVE_PROBABILITIES = ("binary:logistic", "reg:logistic", "multi:softprob", "binary", "multiclass", "cross_entropy")


def library_of(fitted: object) -> str:
    """Return the package that its class is from."""
    return type(fitted).__module__.partition(".")[0]


def is_booster(fitted: object) -> bool:
    """Return whether it is XGBoost's or LightGBM's own model, without their scikit-learn wrapper."""
    return hasattr(fitted, "dump_model")


def column_names(fitted: Any) -> list[str]:
    """Return the columns that it was fitted on, or none if that was an array."""
    names = getattr(fitted, "feature_names_in_", None)
    if is_booster(fitted):
        names = fitted.feature_name() if library_of(fitted) == "lightgbm" else fitted.feature_names
    return [] if names is None or names[0] == "Column_0" else list(map(str, names))  # LightGBM names an array's so


def _reads_categories_by_name(fitted: Any) -> bool:
    """Before 3.1, XGBoost reads their codes, which a column of text does not show."""
    booster = fitted.get_booster() if hasattr(fitted, "get_booster") else fitted
    return library_of(fitted) == "lightgbm" or hasattr(booster, "get_categories")


def _first_step(fitted: Any) -> Any:
    fitted = getattr(fitted, "best_estimator_", fitted)
    return _first_step(fitted.steps[0][1]) if hasattr(fitted, "steps") else fitted


def _text_column(frame: Frame) -> Field:
    texts = [TEXT] if TEXT in frame.names else [name for name in frame.names if frame.type_of(name).text]
    if len(texts) != 1:
        raise DataError(f"The model reads one text a row, and the table has {texts or 'none'}. Name its column 'text'.")
    return texts[0]


def as_fitted(fitted: Any, frame: Frame) -> Any:
    """Return rows as it takes them: in pandas, with the columns that it was fitted on."""
    table = frame.native()
    if hasattr(table, "columns") and not hasattr(table, "iloc"):
        table = nw.from_native(table, eager_only=True).to_pandas()
    first = _first_step(fitted)
    if hasattr(table, "columns") and hasattr(first, "build_analyzer"):  # it would take the columns' names for the texts
        return table[_text_column(frame)]
    if not (hasattr(table, "iloc") and (names := column_names(fitted))):
        return table
    columns = {str(own).replace(" ", "_"): own for own in table.columns if library_of(first) == "lightgbm"}
    columns |= {str(own): own for own in table.columns}
    if absent := [name for name in names if name not in columns]:
        if hasattr(first, "transformers_"):  # a ColumnTransformer needs no column that it drops, such as the target
            return table
        raise DataError(
            f"The model was fitted on a column {absent[0]!r}, which the table lacks. "
            f"{suggest(absent[0], table.columns)}"
        )
    table = table[[columns[name] for name in names]]
    if not _reads_categories_by_name(first):
        return table
    types = {name: frame.type_of(name) for name in table.columns}
    return table.astype({name: "category" for name, own in types.items() if own.text and own.kind != "number"})


def gives_probabilities(booster: Any) -> bool:
    """Return whether a booster's objective shows that."""
    if library_of(booster) == "lightgbm":
        return booster.dump_model(num_iteration=1).get("objective", "").partition(" ")[0] in _GIVE_PROBABILITIES
    return json.loads(booster.save_config())["learner"]["objective"]["name"] in _GIVE_PROBABILITIES


def predicts_the_likeliest(fitted: Any) -> bool:
    """Return whether that is known of a classifier, which then need not run twice."""
    inner = fitted.steps[-1][1] if hasattr(fitted, "steps") else getattr(fitted, "best_estimator_", None)
    if inner is not None:
        return predicts_the_likeliest(inner)
    stock = library_of(fitted) in ("sklearn", "xgboost", "lightgbm")
    return stock and not any(hasattr(fitted, name) for name in ("threshold", "best_threshold_", "probability"))
