"""Getting a default model ready to serve. Only a first download uses the network."""

from mlxserve.core.encoders import Task, purpose_of
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.drafters.download import fetch_head
from mlxserve.models.names import own_name
from mlxserve.models.spec import ModelSpec
from mlxserve.models.table import ModelTable


def fetch_default(table: ModelTable, task: Task = "chat") -> ModelSpec:
    """The settings must name a model for `task`."""
    settings = table.settings
    typed = settings.model_for(task)
    assert typed
    flag = "--model" if task == "chat" else f"--{task}-model"
    is_new = catalog.locate(typed, settings) is None
    if is_new and own_name(typed, settings.presets):
        raise MlxserveError(f"{flag}: {typed} is a preset. Requests can name it, but here give a model.")
    catalog.fetch(typed, settings)
    spec = table.resolve(typed, None).model
    if spec.encoder and task == "chat":
        raise MlxserveError(
            f"{spec.name} is not a chat model. It is {purpose_of(spec.task)}: see --{spec.task}-model."
        )
    if spec.encoder and spec.task != task:
        raise MlxserveError(f"{flag}: {spec.name} is {purpose_of(spec.task)}.")
    if is_new and not spec.encoder and spec.settings.wants_drafter and not spec.settings.draft_model:
        fetch_head(spec.checkpoint, settings)
    return spec
