"""The example service, on loopback."""

import http.client
import json
import re
import time
from dataclasses import replace

import numpy as np

from arborec.datamodules.load import load_split
from arborec.serving.scorers import ItemScores
from arborec.serving.store import SavedModel
from tests.run_helpers import REPOSITORY_ROOT, start_python


def test_service_keeps_serving_while_model_is_replaced(clicks_csv, tmp_path):
    scores = np.arange(90, dtype=np.float32)
    old_model = SavedModel.from_split(load_split(clicks_csv), ("train",), ItemScores(scores))
    old_model.write(tmp_path / "model")

    def send_request(query):
        connection.request("GET", f"/lists?{query}")
        response = connection.getresponse()
        return response.status, json.load(response)

    def get_top_score():
        status, (first, *_) = send_request("user=007&item=i3")
        assert (status, first["source"]) == (200, "model")
        return first["score"]

    with start_python(REPOSITORY_ROOT / "examples/service.py", tmp_path, 0) as service:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)", service.stderr.readline())[1]
            connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
            assert (
                send_request("")[1][0]["source"] == "best-sellers" and send_request("k=0")[0] == 400
            )
            (tmp_path / "model").rename(tmp_path / "removed")
            assert any("Keeping the old model" in line for line in service.stderr)
            assert get_top_score() < 100
            replace(old_model, scorer=ItemScores(scores + 100)).write(tmp_path / "model")
            deadline = time.monotonic() + 30
            while get_top_score() < 100:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            connection.close()
        finally:
            service.kill()
