"""The commands in the first section of docs/recommending.md."""

import pandas as pd

from tests.run_helpers import REPOSITORY_ROOT
from tests.serving.orders import generate_orders

SHORT_RUN_FLAGS = {"auto": ["--backbone", "lightgcn", "--backbone.dim", 8, "--epochs", 4]}


def test_documented_commands_turn_export_into_updated_recommendations(run_cli):
    log = generate_orders()
    export = pd.DataFrame(
        {
            "Customer ID": log.user,
            "StockCode": log["item"],
            "Description": "Pack of " + log["item"],
            "InvoiceDate": pd.Timestamp("2024-01-01") + pd.to_timedelta(log.time, "D"),
        }
    )
    export.to_csv("orders.csv", index=False)
    week = export[:3].assign(InvoiceDate=pd.Timestamp("2024-06-01"))
    pd.concat([week, week.assign(**{"Customer ID": "late"})]).to_csv("week.csv", index=False)

    page = (REPOSITORY_ROOT / "docs/recommending.md").read_text("utf-8")
    for line in filter(None, page.partition("```sh")[2].partition("```")[0].splitlines()):
        _, name, *flags = line.split()
        status, _, errors = run_cli(name, *flags, *SHORT_RUN_FLAGS.get(name, []))
        assert status == 0, errors

    recommendations, purchases = (
        pd.read_csv("lists.csv"),
        set(zip(log.user, log["item"], strict=True)),
    )
    assert set(recommendations.user) == {*log.user, "late"}
    assert (recommendations.name == "Pack of " + recommendations["item"]).all()
    known_user_rows, buy_again_rows = (
        recommendations[recommendations.user != "late"],
        pd.read_csv("again.csv"),
    )
    assert not purchases & set(zip(known_user_rows.user, known_user_rows["item"], strict=True))
    assert purchases >= set(zip(known_user_rows.user, known_user_rows.because, strict=True))
    assert purchases >= set(zip(buy_again_rows.user, buy_again_rows["item"], strict=True))
    assert set(pd.read_csv("similar.csv").like) == set(log["item"])
