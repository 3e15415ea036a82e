"""The product's rules, in one folder for each feature. Nothing here imports a view or a command.

Each folder's `__init__.py` says where to start. Read `connections` first, and then `writes`.
"""
