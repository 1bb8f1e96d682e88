"""The real runner, with no thread and no HTTP."""

import math

from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.models.spec import ModelSpec
from mlxserve.runner.runner import ModelRunner
from support.scheduling import LETTERS


def language_model(checkpoint, drafter=None, folder=None, **settings):
    spec = ModelSpec(checkpoint, Settings(**settings), "chat")
    return LanguageModel(spec, checkpoint.files, LETTERS, None, None, folder, drafter)


def loaded_runner(checkpoint, drafter=None, **settings):
    spec = language_model(checkpoint, drafter, **settings)
    cache = PromptCache()
    cache.default_limit = 2**30
    runner = ModelRunner(spec, cache, None)
    while not runner.load_slice():
        pass
    return runner


class Stepper:
    """It finishes each transfer at once."""

    def __init__(self, runner):
        self._runner, self.take_restored = runner, runner.take_restored

    def run(self, step):
        result = self._runner.execute(step).result()
        while self._runner._cache.advance(math.inf, list):
            pass
        return result
