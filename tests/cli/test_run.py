import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def command(*words, **kwargs):
    return subprocess.run([BIN / words[0], *words[1:]], capture_output=True, text=True, **kwargs)


@pytest.mark.parametrize("name", ["dfdl", "lightning"])
def test_run_hands_the_script_its_arguments(name):
    Path("beside.py").write_text("WORD = 'found'")
    Path("mine.py").write_text("import sys, beside\nif __name__ == '__main__': print(beside.WORD, sys.argv[1:])")
    assert command(name, "run", "mine.py", "--help", "-x", "a b").stdout == "found ['--help', '-x', 'a b']\n"


def test_an_unknown_recipe_gets_a_suggestion_and_no_traceback():
    result = command("dfdl", "run", "car_raceing")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Did you mean 'car_racing'" in result.stderr


def test_recipes_lists_each_with_its_summary():
    assert "car_racing" in command("dfdl", "recipes").stdout.split("Teach a DQN")[0]


def test_help_imports_nothing_heavy():
    script = "import sys, lightning_dfdl.cli.main; assert not {'torch', 'pandas', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_calls_go_to_lightning_sdk_untouched(monkeypatch):
    Path("lightning_sdk/cli").mkdir(parents=True)
    Path("lightning_sdk/cli/entrypoint.py").write_text("import sys\ndef main_cli(): print('sdk', sys.argv[1:])")
    Path("mine.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", ".")
    assert command("lightning", "--help").stdout == "sdk ['--help']\n"
    assert command("lightning", "run", "job", "--name", "x").stdout == "sdk ['run', 'job', '--name', 'x']\n"
    assert command("lightning", "run", "mine.py").stdout == "mine\n"
