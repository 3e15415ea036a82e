"""The Flask views, which parse a request, call a feature in `domain` and render the result.

The sub-packages hold the views, and the modules here hold what they share. Start at `context.py`,
then read `session.py` and `errors.py`.
"""
