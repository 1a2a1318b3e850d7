"""Torch's global precision switches change no vote, on any machine, and are as the user left them afterwards."""

import operator
import threading
from functools import reduce

import pytest
import torch
from torch import nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import Certificates, SmoothedClassifier, certify
from lightning_dfdl.smoothing.switches import switches_off
from tests.smoothing.models import Function, rows

FLAGS = [
    "cuda.matmul.allow_tf32",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
]
MODES = [
    f"{owner}fp32_precision"
    for owner in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.", "mkldnn.conv.")
]
SWITCHES = [
    *(("matmul", mode) for mode in ("high", "medium")),
    *((name, True) for name in FLAGS),
    *((name, "tf32") for name in MODES),
    ("mkldnn.matmul.fp32_precision", "bf16"),
    ("mkldnn.conv.fp32_precision", "bf16"),
]
DATA = [(torch.tensor([2.0, 0.0]), 0), (torch.tensor([0.0, 2.0]), 1)]


@pytest.fixture(autouse=True)
def restored():
    """The block undoes whatever a test turns on, and the test runs as if outside it."""
    from lightning_dfdl.smoothing import switches

    with switches_off():
        undo = switches._undo.pop_all()
    with undo:
        yield
        if read("cuda.matmul.allow_fp16_accumulation"):  # torch 2.6 has no such switch
            torch.backends.cuda.matmul.allow_fp16_accumulation = False


def read(name):
    try:
        if name == "matmul":
            return torch.get_float32_matmul_precision()
        return operator.attrgetter(name)(torch.backends)
    except AttributeError:
        return None
    except RuntimeError:
        return "torch's two kinds of switch disagree"


def turn(name, value):
    if read(name) is None:
        pytest.skip("this release of torch has no such switch")
    if name == "matmul":
        return torch.set_float32_matmul_precision(value)
    *owners, last = name.split(".")
    return setattr(reduce(getattr, owners, torch.backends), last, value)


def state():
    return {name: read(name) for name in ("matmul", *FLAGS, *MODES)}


def any_on():
    return not set(state().values()) <= {"highest", False, "none", "ieee", None}


@pytest.mark.parametrize(("name", "value"), SWITCHES)
def test_no_switch_is_on_while_votes_are_counted_resumed_or_used(name, value):
    model = Function(lambda x: -x if any_on() else x)
    turn(name, value)
    before = state()
    assert any_on()
    for _ in range(2):
        assert certify(model, DATA, 0.5, n=100, out="run.tsv").certified_accuracy(0.5) == 1
    stored = Certificates.read("run.tsv")
    assert (stored.precision, stored.header["switches"]) == ("32-true", "off")
    for smoothed in (SmoothedClassifier.from_certificates(model, stored), SmoothedClassifier(model, 0.5)):
        assert smoothed.predict(DATA[1][0], n=100) == 1
    assert state() == before


def test_rounded_products_give_no_radius_beyond_the_margin():
    """Only a CPU with bfloat16 units would round here: it takes 1000.9 for 1000."""
    model = nn.Linear(64, 64)
    model.weight.data, model.bias.data = torch.eye(64), torch.full((64,), -1001.0)
    model, data = nn.Sequential(model, Function(lambda z: z[:, :1])), [(torch.full((64,), 1000.9), 0)]
    exact = rows(certify(model, data, 0.5, n=10_000, batch_size=1000, outputs="logits"))
    torch.set_float32_matmul_precision("medium")
    assert rows(certify(model, data, 0.5, n=10_000, batch_size=1000, outputs="logits")) == exact
    assert 0 < exact[0]["radius"] < 0.1


def test_a_failure_puts_the_switches_back():
    turn("matmul", "medium")
    before = state()
    with pytest.raises(ZeroDivisionError):
        certify(Function(lambda x: 1 / 0), DATA, 0.5, n=100)
    assert state() == before


def test_a_thread_that_ends_does_not_turn_them_on_under_another():
    turn("matmul", "high")
    inside, leave = threading.Event(), threading.Event()

    def count():
        with switches_off():
            inside.set()
            leave.wait()

    (first := threading.Thread(target=count)).start()
    inside.wait()
    with switches_off():
        leave.set()
        first.join()
        assert not any_on()
    assert read("matmul") == "high"


def test_a_switch_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    with pytest.raises(SetupError, match="Start Python without that variable"):
        certify(nn.Identity(), DATA, 0.5, n=100)
