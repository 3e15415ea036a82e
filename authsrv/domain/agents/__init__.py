"""Agents, who owns them, and the sources that say so."""
