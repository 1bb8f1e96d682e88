"""Asking a server for embeddings and scores."""

import json

import numpy as np

from support.encoder_toys import QUERY, RECORD, TEXTS

RECORDED = json.loads(RECORD.read_text())
SHORT = TEXTS[:3]


def embed(server, model, texts=TEXTS, **fields):
    response = server.http.post("/api/embed", json={"model": model, "input": texts, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def vectors(server, model, texts=TEXTS, **fields):
    return np.array(embed(server, model, texts, **fields)["embeddings"])


def recorded_vectors(kind, count=None):
    return np.array(RECORDED[kind]["vectors"][:count])


def rerank(server, model, query=QUERY, documents=TEXTS, **fields):
    body = {"model": model, "query": query, "documents": documents, **fields}
    response = server.http.post("/v1/rerank", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def scores(reply):
    return [result["relevance_score"] for result in sorted(reply["results"], key=lambda each: each["index"])]


def refusal(server, path, status=400, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


def loaded(server):
    return server.http.get("/v1/status").json()["loaded"]


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
