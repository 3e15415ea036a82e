"""Whether a write may run: its confirmation, the owner's limits, and what was spent.

Start at `states.py`, which has the life of a write, and then read `decide.py`.
"""
