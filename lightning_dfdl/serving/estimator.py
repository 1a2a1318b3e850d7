"""A guarded estimator, which stands wherever scikit-learn expects a classifier or a regressor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone

from lightning_dfdl._files import StrPath
from lightning_dfdl.frames import Frame
from lightning_dfdl.predicting.names import labels_of_classes
from lightning_dfdl.predicting.predictors import Outputs
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.module import GuardedModel

if TYPE_CHECKING:
    from lightning_dfdl.serving.guard import Guard


class GuardedEstimator(BaseEstimator):  # type: ignore[misc]
    """What ``Guard.wrap`` returns for an estimator. ``decide`` gives scores in the order of the rules' labels."""

    def __init__(self, guard: "Guard", model: Any, scaler: Any = None) -> None:
        self.guard, self.model, self.scaler = guard, model, scaler

    @property
    def served(self) -> GuardedModel:
        """The module that does the work."""
        model = vars(self).get("model_", self.model)
        if getattr(vars(self).get("_served"), "model", None) is not model or self._served.guard is not self.guard:
            self._served: GuardedModel = GuardedModel(self.guard, model, None, self.scaler, None, False)
        return self._served

    def __sklearn_is_fitted__(self) -> bool:
        return True  # the model itself says so if it is not

    def fit(self, table: Any, target: Any, **arguments: Any) -> "GuardedEstimator":
        """Fit a copy of the model, as cross-validation does. The guard has nothing to learn."""
        self.model_ = clone(self.model).fit(
            table if self.scaler is None else self.scaler.transform(table), target, **arguments
        )
        return self

    def decide(self, table: Any) -> Decided:
        """Return what ``Guard.apply`` does, with each row's reasons."""
        return self.served.decide(table)

    def guarded_outputs(self, frame: Frame) -> Outputs:
        """As for ``GuardedModel``."""
        return self.served.guarded_outputs(frame)

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        """As for ``GuardedModel``."""
        return self.served.guaranteed(rules)

    def to_onnx(self, path: StrPath, table: Any) -> None:
        """Write one ONNX file from a table's raw columns to guarded decisions. See ``GuardedModel.to_onnx``."""
        self.served.to_onnx(path, table)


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
        values, kind = self.guarded_outputs(self.guard.rules.compiled.conditions.frame(table))
        return self.guard.space.predictions(values, logits=kind == "logits").scores[:, list(self._classes())]

    def predict(self, table: Any) -> Any:
        """Return the guarded classes. A row on which the guard abstains holds ``None``."""
        decided, classes = self.decide(table), self._classes()
        if self.guard.space.multilabel:
            return decided.predictions
        found = self.classes_[np.argsort(list(classes))][decided.predictions]
        return np.where(decided.abstained, None, found) if decided.problems else found
