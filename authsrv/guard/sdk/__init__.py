"""Adapts the policy to the official Python SDK. Start reading at `guard`."""
