"""Signing in, and linking another method, by email, Google or wallet.

Start at `login.py`. Every method ends by calling `finish` in `intent.py`.
"""
