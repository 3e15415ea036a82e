"""Runs an MCP server that speaks stdio, and has it answer as over HTTP. Start at `upstream.py`."""
