import pytest
import torch
from torch import nn

from lightning_dfdl.card import CARDPipeline, CARDReasoner, ClauseSet, Predictor

pytestmark = pytest.mark.gpu


def test_a_pipeline_runs_on_cuda_without_waiting():
    clauses = ClauseSet.parse(
        "cat <=> looks_like_cat\nwhale <=> looks_like_whale\ncat => furry and not flippers\npersian or furry => cat",
        classes=["cat", "whale"],
        predicates=["looks_like_cat", "looks_like_whale", "furry", "flippers", "persian"],
    )
    predictors = [
        Predictor(nn.Linear(3, 3), ["persian", "flippers", "furry"], "sigmoid"),
        Predictor(nn.Linear(3, 2), ["looks_like_cat", "looks_like_whale"], "softmax"),
    ]
    pipeline, x = CARDPipeline(predictors, CARDReasoner(clauses.replace(cost="log"))), torch.randn(8, 3)
    expected, x = pipeline(x), x.cuda()
    pipeline.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = pipeline(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=1e-3)
