"""Coverage-guided fuzzing of all that reads outside bytes."""
