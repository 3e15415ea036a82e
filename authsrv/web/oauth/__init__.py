"""The OAuth endpoints and the consent page."""
