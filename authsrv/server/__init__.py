"""The process that `authsrv serve` runs: the HTTP server and the background jobs.

Start at `front.py`, which receives every request. `jobs.py` lists what runs in the background.
"""
