"""Trained encoders, downloaded as a user would. The expected figures are from sentence-transformers 6.3."""

import pytest

from mlxserve.core.encoders import SUGGESTED_MODELS
from support.embedding import refusal, rerank, scores, vectors

pytestmark = pytest.mark.models

QUESTION = "How do bees make honey?"
DOCUMENTS = [
    "The train to Lyon leaves at noon.",
    "Workers collect nectar and dry it in the comb.",
    "A sonnet has fourteen lines.",
]
COSINES = [-0.01636, 0.38014, 0.08979]
SCORES = [1.2697e-05, 0.00050694, 1.3053e-05]


def test_the_suggested_models_find_the_answer(serve, small_toy):
    server = serve(
        small_toy(), embedding_model=SUGGESTED_MODELS["embedding"], rerank_model=SUGGESTED_MODELS["rerank"]
    )
    question, *documents = vectors(server, "default", [QUESTION, *DOCUMENTS])
    assert [float(question @ document) for document in documents] == pytest.approx(COSINES, abs=1e-4)
    assert scores(rerank(server, "default", QUESTION, DOCUMENTS)) == pytest.approx(SCORES, rel=1e-3)
    assert "256 tokens" in refusal(server, "/v1/embeddings", input="honey " * 300)


def test_mpnet_beside_a_text_that_it_cuts(serve, small_toy):
    server = serve(small_toy(), embedding_model="sentence-transformers/all-mpnet-base-v2")
    long = "The bees fly out, and the workers dry the nectar in the comb. " * 40
    question, *documents = vectors(server, "default", [QUESTION, *DOCUMENTS, long])
    cosines = [float(question @ document) for document in documents]
    assert cosines == pytest.approx([-0.08673, 0.42356, 0.04519, 0.38152], abs=1e-4)
