"""The fields that the rules read. Any other field is accepted and left alone."""

from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

# Names are shown in logs and on approval pages, so they may hold no look-alike characters.
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
Contracts = dict[str, dict[str, str]]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, alias_generator=to_camel)


class UpstreamBlock(Part):
    transport: Literal["mcp_remote", "rest", "contract_call"]
    url: str | None = None
    auth: Any = None


class Invoke(Part):
    tool: str | None = None
    arguments: dict[str, Any] = {}
    method: str | None = None
    path: str | None = None
    query: dict[str, Any] = {}
    body: Any = None


class Param(Part):
    role: str | None = None


class TokenApproval(Part):
    token: str
    spender: str
    amount: Any


class Pin(Part):
    path: str
    to: Literal["self", "owner"]


class Payment(Part):
    """The format does not say whether these belong to `write` or to `call`, so both are read."""

    payable: bool = False
    state_mutability: str | None = None
    value: Any = Field(None, validation_alias=AliasChoices("value", "valueWei"))
    max_value_wei: Any = None


class ContractCall(Payment):
    contract: str
    function: str = Field(max_length=2000)
    args: dict[str, Any] = {}
    pins: list[Pin] = []


class WriteBlock(Payment):
    chains: list[int] = Field(min_length=1, max_length=100)
    params: dict[str, Param] = {}
    approvals: list[TokenApproval] = []
    call: ContractCall
    opens_position: bool = False
    exit: str | None = None
    max_amount_usd: Annotated[Decimal, Field(ge=0, strict=False)] | None = None


class Entry(Part):
    """One item of `actions`."""

    action: Identifier
    read_only: bool
    description: str = ""
    billing_tier: str | None = None
    input_schema: dict[str, Any]
    output_schema: Any = None
    fixture_params: dict[str, Any] | None = None
    invoke: Invoke | None = None
    write: WriteBlock | None = None

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.input_schema.get("properties")
        return properties if isinstance(properties, dict) else {}
