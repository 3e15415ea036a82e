"""Checking who owns an agent with an outside source, and revoking an earlier owner's access.

Start at `statuses.py`. `recheck.py` checks one agent on demand, and `sweep.py` checks them all.
"""
