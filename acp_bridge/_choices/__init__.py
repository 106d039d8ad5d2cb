"""What a caller asks to change (`change.py`), and the calls that it takes (`planner.py`). Pure."""
