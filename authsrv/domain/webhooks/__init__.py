"""Posting events to the operator's backend. Start at `manage.py`, and then read `sending.py`."""
