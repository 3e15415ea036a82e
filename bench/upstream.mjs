// An MCP server that costs almost nothing: every call gets the same result.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const result = { content: [{ type: "text", text: "pong" }] };
const list = { tools: ["ping", "pay"].map((name) => ({ name, inputSchema: { type: "object" } })) };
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
  const { id, method } = await json(request).catch(() => ({}));
  response.setHeader("content-type", "application/json");
  if (method === "initialize") response.setHeader("mcp-session-id", "session");
  response.end(JSON.stringify({ jsonrpc: "2.0", id, result: method === "tools/list" ? list : result }));
}).listen(JSON.parse(process.argv[2]).port, "127.0.0.1");
