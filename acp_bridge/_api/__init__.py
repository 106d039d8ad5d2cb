"""The public classes. They check arguments, and hand each call to the service."""
