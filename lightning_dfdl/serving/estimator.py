"""A guarded estimator, which stands wherever scikit-learn expects a classifier or a regressor."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

from lightning_dfdl._files import StrPath
from lightning_dfdl.frames import Frame
from lightning_dfdl.predicting.fitted import column_names
from lightning_dfdl.predicting.names import labels_of_classes
from lightning_dfdl.predicting.predictors import Outputs
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.module import GuardedModel, fields_for

if TYPE_CHECKING:
    from lightning_dfdl.serving.guard import Guard


class GuardedEstimator(BaseEstimator):  # type: ignore[misc]
    """What ``Guard.wrap`` returns for an estimator. ``decide`` gives scores in the order of the rules' labels."""

    def __init__(self, guard: "Guard", model: Any, scaler: Any = None, fields: Sequence[str] | None = None) -> None:
        self.guard, self.model, self.scaler, self.fields = guard, model, scaler, fields

    @property
    def served(self) -> GuardedModel:
        """The module that does the work."""
        model = vars(self).get("model_", self.model)
        if getattr(vars(self).get("_served"), "model", None) is not model or self._served.guard is not self.guard:
            scaler = self.scaler_ if "model_" in vars(self) else self._transformer()
            self._served: GuardedModel = GuardedModel(self.guard, model, None, scaler, None, False)
        return self._served

    def _transformer(self) -> Any:
        """Return the scaler. Where that or the model was fitted on an array, a step that picks ``fields`` leads it."""
        first = self.model if self.scaler is None else self.scaler
        if self.fields is None or column_names(first):
            fields_for(first, self.fields)
            return self.scaler
        picker = make_column_transformer(("passthrough", list(self.fields)))
        picker.fit(pd.DataFrame(0.0, [0], list(self.fields)))
        return picker if self.scaler is None else make_pipeline(picker, self.scaler)

    def _named(self, table: Any) -> Any:
        """Give an array the names of its columns."""
        names = self.fields or self.served.layout.fields or column_names(self.served.model)
        return pd.DataFrame(table, columns=list(names)) if names and isinstance(table, np.ndarray) else table

    def __sklearn_is_fitted__(self) -> bool:
        return True  # the model itself says so if it is not

    def fit(self, table: Any, target: Any, **arguments: Any) -> "GuardedEstimator":
        """Fit copies of the scaler and the model, as cross-validation does. The guard has nothing to learn."""
        table, transformer = self._named(table), self._transformer()
        self.scaler_ = None if transformer is None else clone(transformer)
        inputs = table if self.scaler_ is None else self.scaler_.fit_transform(table, target)
        self.model_ = clone(self.model).fit(inputs, target, **arguments)
        return self

    def decide(self, table: Any) -> Decided:
        """Return what ``Guard.apply`` does, with each row's reasons."""
        return self.served.decide(self._named(table))

    def guarded_outputs(self, frame: Frame) -> Outputs:
        """As for ``GuardedModel``."""
        return self.served.guarded_outputs(frame)

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        """As for ``GuardedModel``."""
        return self.served.guaranteed(rules)

    def to_onnx(self, path: StrPath, table: Any) -> None:
        """Write one ONNX file from a table's raw columns to guarded decisions. See ``GuardedModel.to_onnx``."""
        self.served.to_onnx(path, self._named(table))


class GuardedRegressor(RegressorMixin, GuardedEstimator):  # type: ignore[misc]
    """A regressor behind the guard."""

    def predict(self, table: Any) -> Floats:
        """Return the guarded values."""
        return np.asarray(self.decide(table).predictions)


class GuardedClassifier(ClassifierMixin, GuardedEstimator):  # type: ignore[misc]
    """A classifier behind the guard. Its classes are the model's own, and then any label that those lack."""

    def _classes(self) -> dict[int, Any]:
        """Return the class of each label, in the classes' order."""
        space, own = self.guard.space, getattr(self.served.model, "classes_", None)
        if own is None or not space.single:
            return dict(enumerate(space.atoms))
        found = dict(zip(labels_of_classes(own, space), own, strict=True))
        named = isinstance(own[0], str)
        return found | {place: name if named else place for place, name in enumerate(space.atoms) if place not in found}

    @property
    def classes_(self) -> Any:
        """The classes, in the order of ``predict_proba``."""
        return np.array(list(self._classes().values()))

    def predict_proba(self, table: Any) -> Floats:
        """Return the guarded probability of each class. A row on which the guard abstains holds NaN."""
        values, kind = self.guarded_outputs(self.guard.rules.compiled.conditions.frame(self._named(table)))
        return self.guard.space.predictions(values, logits=kind == "logits").scores[:, list(self._classes())]

    def predict(self, table: Any) -> Any:
        """Return the guarded classes. A row on which the guard abstains holds ``None``."""
        decided, classes = self.decide(table), self._classes()
        if self.guard.space.multilabel:
            return decided.predictions
        found = self.classes_[np.argsort(list(classes))][decided.predictions]
        return np.where(decided.abstained, None, found) if decided.problems else found
