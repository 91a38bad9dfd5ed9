"""What a new process imports and prints."""

import pytest

import arborec
from tests.run_helpers import start_python, wait_for_exit


def test_version_flag_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"arborec {arborec.__version__}\n", "")


def test_modules_import_without_cycles_when_lazy_imports_are_eager():
    script = """
import importlib, pkgutil, sys
sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("arborec"))
import arborec
for module in pkgutil.walk_packages(arborec.__path__, "arborec."):
    if module.name != "arborec.__main__":
        importlib.import_module(module.name)
"""
    assert wait_for_exit(start_python("-c", script)) == ("", "")


@pytest.mark.parametrize(("function", "package"), [("tune", "optuna"), ("report", "matplotlib")])
def test_missing_extra_raises_error_with_install_command(function, package, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(arborec.errors.ArborecError, match=rf"{package}.*\[{function}\]"):
        getattr(arborec, function)("grocery")
