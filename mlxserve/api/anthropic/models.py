"""Anthropic's listing of models. It has the same path as OpenAI's, so one answer holds the fields of both."""

from datetime import UTC, datetime

from mlxserve.core.request import Json


def model_fields(name: str, modified: float) -> Json:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(int(modified), UTC).isoformat(),
        "lifecycle": "active",
    }


def page_fields(entries: list[Json]) -> Json:
    return {"first_id": entries[0]["id"], "last_id": entries[-1]["id"], "has_more": False} if entries else {}
