"""Connections and the tokens that point at them: issue, verify, rotate, revoke."""
