"""The parts of a request's body that several protocols share."""
