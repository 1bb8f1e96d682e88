"""From tokens to the events that a client sees."""
