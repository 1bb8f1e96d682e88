"""Running as a launchd agent."""
