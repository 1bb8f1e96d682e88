"""Anthropic's listing of models. It has the same path as OpenAI's, so one answer holds the fields of both."""

from datetime import UTC, datetime

from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint


def model_fields(checkpoint: Checkpoint) -> Json:
    return {
        "type": "model",
        "display_name": checkpoint.name,
        "created_at": datetime.fromtimestamp(int(checkpoint.modified), UTC).isoformat(),
        "lifecycle": "active",
    }


def page_fields(entries: list[Json]) -> Json:
    return {"first_id": entries[0]["id"], "last_id": entries[-1]["id"], "has_more": False} if entries else {}
