"""A typed client for version 1 of the Agent Client Protocol."""
