"""Operations that span features, each complete in one call with its event and its notice.

Start with `operator` and `listings` for the commands, `resource_calls` for what MCP servers ask,
`admin_tokens`, `directory` and `keys` for the admin API, `sign_in` and `account_lifecycle` for
accounts, and `prune` for retention.
"""
