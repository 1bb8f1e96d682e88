"""Which drafter a model has or was given, from configs and file headers alone."""

from mlxserve.models.drafters.spec import DrafterSpec, Kind

__all__ = ["DrafterSpec", "Kind"]
