"""The MCP servers that tokens are issued for, and their scopes."""
