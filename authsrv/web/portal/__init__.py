"""The pages where a person manages connections, agents, keys, approvals and their account."""
