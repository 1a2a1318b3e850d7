"""CARD: a main classifier and knowledge predictors, joined by weighted logic clauses."""

from lightning_dfdl.card.builders import attribute_clauses, hierarchy_clauses, main_clauses, word_clauses
from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.confidences import ConfidenceModel
from lightning_dfdl.card.pipeline import CARDPipeline, Predictor
from lightning_dfdl.card.pseudo_data import PseudoDataModule
from lightning_dfdl.card.reasoner import CARDReasoner
from lightning_dfdl.card.sampling import BalancedSampler
from lightning_dfdl.card.sween import SWEEN
from lightning_dfdl.card.theory import ensemble_accuracy, ideal_reasoner_bound

__all__ = [
    "SWEEN",
    "BalancedSampler",
    "CARDPipeline",
    "CARDReasoner",
    "ClauseSet",
    "ConfidenceModel",
    "Predictor",
    "PseudoDataModule",
    "attribute_clauses",
    "ensemble_accuracy",
    "hierarchy_clauses",
    "ideal_reasoner_bound",
    "main_clauses",
    "word_clauses",
]
