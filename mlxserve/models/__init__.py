"""Models on disk: their files, their list, their drafters and their vocabularies."""
