"""The ASGI front, the background job runner and the server process."""
