import re

from tests.run_helpers import REPOSITORY_ROOT


def test_imports_follow_documented_layer_order():
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text("utf-8")
    table = page.partition("| Layer |")[2].partition("\n\n")[0]
    order = re.findall(r"`(\w+)(?:/|\.py)`", table)
    for file in (REPOSITORY_ROOT / "arborec").rglob("*.py"):
        package = file.relative_to(REPOSITORY_ROOT / "arborec").parts[0].removesuffix(".py")
        if package in ("__init__", "__main__"):
            continue
        source = file.read_text("utf-8")
        imported = re.findall(r"from arborec\.(\w+)", source)
        for names in re.findall(r"from arborec import (.+)", source):
            imported += [name for name in names.split(", ") if name != "__version__"]
        assert set(imported) <= set(order[: order.index(package) + 1]), file
