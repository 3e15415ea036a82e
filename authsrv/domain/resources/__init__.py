"""The MCP servers that tokens are issued for, which OAuth calls resources.

Start with `resources`, which registers and finds them. `scopes` has their levels of access.
"""
