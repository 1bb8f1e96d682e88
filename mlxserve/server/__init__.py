"""The event loop's side: it prepares requests for the engine, and hands out their events."""
