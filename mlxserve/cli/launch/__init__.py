"""`mlxserve launch`: a coding agent, pointed at a server."""
