"""Connections, each of which lets one app or key act for one agent, and their tokens.

Start at `validation.py`, which says when a token is valid. Consent is stored by
`authorizations.py`, and codes and refresh tokens are redeemed by `exchange.py`.
"""
