"""Recommendations over HTTP, from a run that may be replaced at any time.

pip install flask waitress && python examples/service.py runs/current 8000
curl 'http://127.0.0.1:8000/lists?user=007&item=i3&item=i9&k=5'
"""

import logging
import sys
import threading
import time
from pathlib import Path

import flask
import waitress

from arborec import Recommender
from arborec.errors import ArborecError

app = flask.Flask(__name__)
app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]


@app.get("/lists")
def get_recommendations():
    """The parameters `user` and `item` (repeatable) are both optional."""
    query = flask.request.args
    user, history = query.get("user", ""), query.getlist("item")
    k = min(query.get("k", 10, type=int), 100)
    try:
        table = app.config["MODEL"].recommend(user, k, history=history, explain=True, fallback=True)
    except ArborecError as error:
        return {"error": str(error)}, 400
    return table.to_pylist()


def load_recommender(run_directory: Path) -> Recommender:
    recommender = Recommender.load(run_directory)
    recommender.recommend(recommender.model.users["id"][0], explain=True)  # Warm the caches.
    return recommender


def watch_model(run_directory: Path, loaded_header: bytes) -> None:
    """Poll for a new model. The old one serves requests until the new one has loaded."""
    while True:
        time.sleep(0.5)
        try:
            if (header := (run_directory / "model/model.json").read_bytes()) != loaded_header:
                app.config["MODEL"], loaded_header = load_recommender(run_directory), header
        except (ArborecError, OSError) as error:
            logging.warning("Keeping the old model, as %s failed to load: %s", run_directory, error)


if __name__ == "__main__":
    run_directory, port = Path(sys.argv[1]), int(sys.argv[2])
    header = (run_directory / "model/model.json").read_bytes()
    app.config["MODEL"] = load_recommender(run_directory)
    threading.Thread(target=watch_model, args=(run_directory, header), daemon=True).start()
    logging.basicConfig(level=logging.INFO)
    waitress.serve(app, host="127.0.0.1", port=port)
