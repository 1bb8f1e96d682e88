"""From a ChatRequest to the tokens that the model sees."""
