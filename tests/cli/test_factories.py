import sys
from pathlib import Path

import pytest

from lightning_dfdl.cli.factories import load_factory
from lightning_dfdl.errors import SetupError

MODULE = """
class Model:
    def forward(self, x): ...
    __call__ = forward
    @classmethod
    def trained(cls): return "trained"

def make(size=3): return [0] * size
def needy(path): ...
def forgetful(): ...
def faulty(): raise KeyError("mine")
instance, number = Model(), 4
"""


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("sub").mkdir()
    for path in ("my_things.py", "sub/deep_things.py", "sub/json.py"):
        Path(path).write_text(MODULE)
    Path("needs_more.py").write_text("import absent_package")
    yield
    for name in ("my_things", "deep_things", "sub", "sub.deep_things"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "spec", ["my_things:make", "my_things.py:make()", "sub.deep_things:make", "sub/deep_things.py:make"]
)
def test_a_factory_is_found_by_module_or_path_and_called(spec):
    assert load_factory(spec) == [0, 0, 0]


def test_a_class_or_its_method_is_a_factory():
    assert type(load_factory("my_things:Model")).__name__ == "Model"
    assert load_factory("my_things:Model.trained") == "trained"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("model.ckpt", "form module:factory"),
        ("my_things:", "form module:factory"),
        (".my_things:make", "not a module's name"),
        ("absent.things:make", "no module 'absent.things'"),
        ("absent.py:make", "no file absent.py"),
        ("needs_more:make", "imports absent_package"),
        ("sub/json.py:make", "already named 'json'"),
        ("my_things:mkae", "Did you mean 'make'"),
        ("my_things:instance", "is a Model"),
        ("my_things:number", "is a int"),
        ("my_things:needy", "needs arguments.*path"),
        ("my_things:forgetful", "returned None"),
    ],
)
def test_a_mistake_is_named(spec, message):
    with pytest.raises(SetupError, match=message):
        load_factory(spec)


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(KeyError, match="mine"):
        load_factory("my_things:faulty")
