"""Posting events to the operator's backend. Start at `endpoints.py`, and then read `sending.py`."""
