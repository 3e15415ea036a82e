"""The three calls that authsrv makes to a backend that keeps its own agents.

AUTHSRV_AGENTS_TOKEN=change-me flask --app examples/backend.py run --port 9000
"""

import hmac
import uuid

from flask import Flask, request


def create_app():
    app = Flask(__name__)
    app.config.from_prefixed_env("AUTHSRV", loads=str)
    agents = app.config["AGENTS"] = {}  # stands for your database: id -> {"name", "owners"}

    @app.before_request
    def authenticate():
        given = request.headers.get("Authorization", "")
        expected = f"Bearer {app.config['AGENTS_TOKEN']}"
        if not hmac.compare_digest(given.encode(), expected.encode()):
            return {"error": "unauthorized"}, 401
        return None

    def owned_by(identities):
        return [
            {"id": agent_id, "name": agent["name"]}
            for agent_id, agent in agents.copy().items()
            if set(agent["owners"]) & set(identities)
        ]

    @app.post("/list")
    def list_agents():
        return {"agents": owned_by(request.json["identities"])}

    @app.post("/create")
    def create_agent():
        identities, name = request.json["identities"], request.json["name"]
        if any(agent["name"] == name for agent in owned_by(identities)):
            return {"message": f"You already have an agent named {name}."}, 409
        agent_id = str(uuid.uuid4())
        agents[agent_id] = {"name": name, "owners": identities}
        return {"id": agent_id, "name": name}

    @app.post("/owners")
    def owners():
        # None stops the agent's access, for good after a day. When unsure, leave the id out.
        return {
            "owners": {
                agent_id: agents[agent_id]["owners"] if agent_id in agents else None
                for agent_id in request.json["ids"]
            }
        }

    return app
