"""Signing in and linking a method: by email, Google, wallet, passkey or the operator's login.

Start at `login.py`. Every method ends by calling `finish` in `intent.py`.
"""
