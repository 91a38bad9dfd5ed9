import sys

from arborec import process


def test_environment_defaults_apply_before_torch_import_and_keep_user_values(monkeypatch):
    monkeypatch.setattr(process.os, "environ", environment := {})
    process.configure_environment()
    assert not environment and not process.are_huge_pages_enabled()

    monkeypatch.delitem(sys.modules, "torch")
    process.configure_environment()
    assert "GOMP_SPINCOUNT" in environment and process.are_huge_pages_enabled()

    user_environment = {"OMP_WAIT_POLICY": "ACTIVE", "THP_MEM_ALLOC_ENABLE": "0"}
    monkeypatch.setattr(process.os, "environ", environment := dict(user_environment))
    process.configure_environment()
    assert environment == user_environment
