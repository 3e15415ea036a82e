// The least that a gateway can do: introspect each request's token, then pipe the request through.
import { Agent, createServer, request as send } from "node:http";
import { json } from "node:stream/consumers";

const { port, issuer, authorization, resource, upstream } = JSON.parse(process.argv[2]);
const agent = new Agent({ keepAlive: true });

function introspect(token) {
  const headers = { authorization, "content-type": "application/x-www-form-urlencoded" };
  return new Promise((resolve, reject) => {
    send(`${issuer}/introspect`, { method: "POST", headers, agent }, resolve)
      .on("error", reject)
      .end(`token_type_hint=access_token&token=${encodeURIComponent(token)}`);
  }).then(json);
}

createServer(async (request, response) => {
  const { authorization = "", host, ...headers } = request.headers;
  const { active, aud } = await introspect(authorization.slice("Bearer ".length));
  if (!active || aud !== resource) return response.writeHead(401).end();
  const forwarded = send(upstream, { method: request.method, headers, agent }, (reply) => {
    reply.pipe(response.writeHead(reply.statusCode, reply.headers));
  });
  request.pipe(forwarded.on("error", () => response.destroy()));
}).listen(port, "127.0.0.1");
