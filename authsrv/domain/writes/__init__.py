"""Deciding whether a write may run, from its confirmation, the owner's limits and past spending.

Start at `states.py`, which has the life of a write, and then read `decide.py`.
"""
