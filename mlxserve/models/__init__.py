"""Models on disk: their files, their list and their vocabularies."""
