"""Signing in, and linking another method, by email, Google or wallet."""
