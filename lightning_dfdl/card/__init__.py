"""CARD: a main classifier and knowledge predictors, joined by weighted logic clauses."""

from lightning_dfdl.card.builders import attribute_clauses, hierarchy_clauses, main_clauses, word_clauses
from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.confidences import ConfidenceModel
from lightning_dfdl.card.diagnosis import Diagnosis, diagnose
from lightning_dfdl.card.fitting import fit_pipeline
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
    "Diagnosis",
    "Predictor",
    "PseudoDataModule",
    "attribute_clauses",
    "diagnose",
    "ensemble_accuracy",
    "fit_pipeline",
    "hierarchy_clauses",
    "ideal_reasoner_bound",
    "main_clauses",
    "word_clauses",
]
