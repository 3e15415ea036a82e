"""MCP's Streamable HTTP transport, between a client and the server that a host puts behind it.

Start reading at `routes`, which finds the caller and hands each message to the policy. `relay`
carries what the policy lets through to the server, and the reply back to the client.
"""
