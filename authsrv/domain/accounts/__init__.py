"""Users, the identities that prove them, and their signed-in browsers."""
