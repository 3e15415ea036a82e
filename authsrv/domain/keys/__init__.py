"""Keys and bootstrap tokens: access to an agent without an OAuth flow.

Start with `minting`. `bootstrap` is what a bootstrap token can do, `onboarding_steps` gets a first
key without a browser, and `key_import` takes over an operator's existing keys.
"""
