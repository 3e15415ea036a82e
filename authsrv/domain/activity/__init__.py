"""What an owner's agents did, and who changed their access. It only reads writes and events.

Start at `timeline.py`, which finds the rows. `entries.py` says what each one shows.
`event_feed.py` gives the same events to the operator's systems.
"""
