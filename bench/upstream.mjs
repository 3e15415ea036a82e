// An MCP server that costs almost nothing: each tool has a constant result.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const { port, file } = JSON.parse(process.argv[2]);
const { tools, results } = JSON.parse(readFileSync(file));
const plain = (name) => ({ name, inputSchema: { type: "object" } });
const list = { tools: [...["ping", "pay", "tip"].map(plain), ...tools] };
const pong = { content: [{ type: "text", text: "pong" }] };
const notice = { jsonrpc: "2.0", method: "notifications/tools/list_changed" };

// A listening stream gets an event at once, and another every five seconds.
function listen(response) {
  const notify = () => response.write(`data: ${JSON.stringify(notice)}\n\n`);
  const timer = setInterval(notify, 5000);
  response.writeHead(200, { "content-type": "text/event-stream" });
  response.on("close", () => clearInterval(timer));
  notify();
}

createServer(async (request, response) => {
  if (request.method === "GET") return listen(response);
  const { id, method, params } = await json(request).catch(() => ({}));
  response.setHeader("content-type", "application/json");
  if (method === "initialize") response.setHeader("mcp-session-id", "session");
  const result = method === "tools/list" ? list : (results[params?.name] ?? pong);
  response.end(JSON.stringify({ jsonrpc: "2.0", id, result }));
}).listen(port, "127.0.0.1");
