"""Getting a model ready to serve. Only a first download uses the network."""

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import EncoderTask, purpose_of
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.download import fetch_head
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.encoders.task import task_of


def fetch_default_model(settings: Settings) -> Checkpoint:
    is_new = catalog.locate(settings.model, settings) is None
    checkpoint = catalog.fetch(settings.model, settings)
    if drafter := drafter_format(checkpoint.config):
        raise MlxserveError(f"{checkpoint.name} is not a chat model. It is {drafter.purpose}.")
    if task := task_of(checkpoint, settings):
        raise MlxserveError(
            f"{checkpoint.name} is not a chat model. It is {purpose_of(task)}: see --{task}-model."
        )
    own = settings.for_model(checkpoint.name)
    if is_new and own.wants_drafter and not own.draft_model:
        fetch_head(checkpoint, settings)
    return checkpoint


def fetch_default_encoder(task: EncoderTask, settings: Settings) -> Checkpoint | None:
    """The encoder that the settings name for this task, if any."""
    if not (name := settings.encoder_for(task)):
        return None
    checkpoint = catalog.fetch(name, settings)
    if (actual := task_of(checkpoint, settings)) and actual != task:
        raise MlxserveError(f"--{task}-model: {checkpoint.name} is {purpose_of(actual)}.")
    return checkpoint
