"""The base of the JSON API's request and reply models."""

from pydantic import BaseModel, ConfigDict


class Body(BaseModel):
    # A misspelt field, such as an amount, must not pass for one that was left out.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
