-- wrk's script. Arguments: the load's name, a seed, the first token's number, how many tokens,
-- and the caller's credentials. Each load makes a request and judges a reply.
local FORM = "application/x-www-form-urlencoded"
local first, count, credentials
local loads, load = {}, nil

local function numbered(prefix, number) return string.format("%s-%043d", prefix, number) end
local function any_token() return numbered("at", first + math.random(count) - 1) end
local function has(body, text) return body:find(text, 1, true) end

loads.introspect = {
  request = function()
    local headers = { ["Content-Type"] = FORM, Authorization = credentials }
    return wrk.format("POST", "/introspect", headers, "token_type_hint=access_token&token=" .. any_token())
  end,
  accepts = function(body)
    return has(body, '"active":true') and has(body, '"scope":"mcp:read"')
      and has(body, '"aud":"https://mcp.example.com/mcp"')
  end,
}

-- Each reply's refresh token joins the back of a queue, so every request is a real rotation.
local queue, taken, seen = {}, 0, {}
loads.refresh = {
  prepare = function()
    for place = 1, count do
      queue[place] = numbered("rt", first + place - 1)
      seen[queue[place]] = true
    end
  end,
  request = function()
    taken = taken + 1
    local body = "grant_type=refresh_token&client_id=" .. credentials .. "&refresh_token=" .. queue[taken]
    return wrk.format("POST", "/token", { ["Content-Type"] = FORM }, body)
  end,
  accepts = function(body)
    local token = body:match('"refresh_token": ?"([^"]+)"')
    if not token or seen[token] or not has(body, '"access_token"') then return false end
    queue[#queue + 1], seen[token] = token, true
    return true
  end,
}

local function tool_call(name, arguments, expected)
  local call = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%s","arguments":%s}}'
  return {
    request = function()
      return wrk.format("POST", "/mcp", {
        Accept = "application/json, text/event-stream",
        Authorization = "Bearer " .. any_token(),
        ["Content-Type"] = "application/json",
        ["MCP-Protocol-Version"] = "2025-11-25",
      }, call:format(name, arguments()))
    end,
    accepts = function(body) return has(body, expected) end,
  }
end

local function nothing() return "{}" end
local function any_order()
  local order = '{"symbol":"%s","side":"%s","quantity":"0.%06d"}'
  local symbol, side = ({ "ETH", "BTC" })[math.random(2)], ({ "buy", "sell" })[math.random(2)]
  return order:format(symbol, side, math.random(999))
end

loads.call = tool_call("ping", nothing, '"text":"pong"')
loads.read = tool_call("get_portfolio", nothing, '"cash_usd":')
loads.write = tool_call("place_order", any_order, '"status":"filled"')

function init(args)
  load, first, count, credentials = loads[args[1]], tonumber(args[3]), tonumber(args[4]), args[5]
  math.randomseed(tonumber(args[2]))
  if load.prepare then load.prepare() end
end

function request() return load.request() end

function response(status, _, body)
  if status ~= 200 or not load.accepts(body) then
    io.stderr:write("A bad reply: ", status, " ", body, "\n")
    os.exit(1)
  end
end

function done(summary, latency)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, lost, summary.duration, latency:percentile(50), latency:percentile(99))
end
