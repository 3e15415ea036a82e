"""Tools that only pass a request on to authsrv. Their docstrings are what the model reads."""

from collections.abc import Callable
from typing import Any

from pydantic.alias_generators import to_camel

from authsrv.guard.authsrv_client import AuthsrvClient
from authsrv.guard.callers import caller


def onboarding_tools(authsrv: AuthsrvClient) -> dict[str, Callable[..., Any]]:
    async def step(path: str, **fields: Any) -> dict[str, Any]:
        if path.endswith("/start"):  # authsrv limits each caller's starts
            fields["caller_address"] = caller().address
        reply = await authsrv.onboard(path, **fields)
        return {to_camel(name): value for name, value in reply.items()}

    async def start_email(email: str, agentName: str | None = None) -> dict[str, Any]:
        """Begin creating a new agent: mails a code to the person who will own it."""
        return await step("email/start", email=email, agent_name=agentName)

    async def complete_email(challengeId: str, code: str) -> dict[str, Any]:
        """Create the agent with the mailed code. Save the agentApiKey: it is shown once."""
        return await step("email/complete", challenge_id=challengeId, code=code)

    async def start_wallet(
        address: str, chainId: int, agentName: str | None = None
    ) -> dict[str, Any]:
        """Begin creating a new agent: gives a message for the owner's wallet to sign."""
        return await step("wallet/start", address=address, chain_id=chainId, agent_name=agentName)

    async def complete_wallet(challengeId: str, signature: str) -> dict[str, Any]:
        """Create the agent with the wallet's signature. Save the agentApiKey: it is shown once."""
        return await step("wallet/complete", challenge_id=challengeId, signature=signature)

    return {
        "startEmailOnboarding": start_email,
        "completeEmailOnboarding": complete_email,
        "startWalletOnboarding": start_wallet,
        "completeWalletOnboarding": complete_wallet,
    }


def revoke_tool(authsrv: AuthsrvClient) -> Callable[..., Any]:
    async def revoke_agent_access() -> dict[str, Any]:
        """Revoke the credential that makes this call, at once and for good."""
        await authsrv.revoke(caller().token)
        return {"revoked": True}

    return revoke_agent_access
