"""Session records, and the SQLite file that keeps them."""
