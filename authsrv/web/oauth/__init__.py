"""The OAuth endpoints and the consent page.

Read them in the order of a flow: `authorize.py`, `consent.py`, then `tokens.py`.
"""
