-- What Envoy's transcoder lacks: grpc-gateway's stream lines, server-sent events that resume, a token for
-- callers that cannot send headers, a reply to the wrong method or an unknown key, and /healthz.

local ROUTES = require("envoy.routes").routes
local check_fields = require("envoy.fields")
local BYTE_ORDER_MARK = "\239\187\191"

-- Requests ------------------------------------------------------------------------------------------------

local function answer_health(request)
  local EMPTY_REQUEST, SERVING = "\0\0\0\0\0", "\0\0\0\0\2\8\1"  -- as gRPC frames
  local _, reply = request:httpCall("sandlot", {
    [":method"] = "POST",
    [":path"] = "/grpc.health.v1.Health/Check",
    [":authority"] = "localhost",
    ["content-type"] = "application/grpc",
    ["te"] = "trailers",
  }, EMPTY_REQUEST, 5000)
  if reply ~= SERVING then return request:respond({[":status"] = "503"}, "it fails its health check") end
  request:respond({[":status"] = "200", ["content-type"] = "application/json"}, '{"status":"SERVING"}\n')
end

local function methods_of(path)
  for _, route in ipairs(ROUTES) do
    if path:find(route.pattern) then return route.methods end
  end
end

local function refuse_method(request, methods)
  local names = {}
  for name in pairs(methods) do names[#names + 1] = name end
  table.sort(names)
  local allow = table.concat(names, ", ")
  request:respond({[":status"] = "405", allow = allow}, "This path does not take that method. Use " .. allow .. ".")
end

-- The token leaves the path here, so that neither the server nor an access log sees it there.
-- Returns the rest of the query.
local function take_token(headers, path, query)
  local token, kept = nil, {}
  for parameter in query:gmatch("[^&]+") do
    local value = parameter:match("^access_token=(.*)")
    if value then token = value else kept[#kept + 1] = parameter end
  end
  if not token then return query end
  headers:replace(":path", #kept > 0 and path .. "?" .. table.concat(kept, "&") or path)
  token = token:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end)
  if headers:get(":method") == "GET" and not headers:get("authorization") and token:find("^[ -~]+$") then
    headers:replace("authorization", "Bearer " .. token)
  end
  return table.concat(kept, "&")
end

-- Waiting for the whole body is what holds it to the route's limit: the transcoder would take any amount.
local function read_json_body(request)
  local body = request:body()
  local text = body and body:getBytes(0, body:length()) or ""
  if text:sub(1, 3) == BYTE_ORDER_MARK then
    text = text:sub(4)
    body:setBytes(text)
  end
  return text
end

function envoy_on_request(request)
  local headers = request:headers()
  if (headers:get("content-type") or ""):find("^application/grpc") then return end
  local path, query = headers:get(":path"):match("^([^?]*)%??(.*)")
  query = take_token(headers, path, query)
  if path == "/healthz" then return answer_health(request) end

  local methods = methods_of(path)
  if not methods then return request:respond({[":status"] = "404"}, "") end
  local call = methods[headers:get(":method")]
  if not call then return refuse_method(request, methods) end

  if call.json_stream then
    local wants_events = (headers:get("accept") or ""):lower():find("text/event-stream", 1, true)
    local kind = wants_events and "events" or "lines"
    -- A session's events may have many watchers, so the server writes their lines, once.
    if call.request == "WatchEventsRequest" then
      headers:replace("x-stream-as", kind)
      kind = "finished"
    end
    request:streamInfo():dynamicMetadata():set("sandlot", "stream", kind)
  end
  -- The transcoder drops it, and by it the server tells a whole upload from one that was cut short.
  local length = not call.json_body and headers:get("content-length")
  if length then headers:replace("x-body-length", length) end

  -- Last, because `headers` cannot be used once the script has waited for the body.
  local refusal = check_fields(call, query, call.json_body and read_json_body(request) or "")
  if refusal then
    request:streamInfo():dynamicMetadata():set("refusal", "reason", refusal.reason)
    return request:respond({[":status"] = "400"}, refusal.message)
  end
end

-- Responses -----------------------------------------------------------------------------------------------

-- The status in a message that reports a failure. The server sets no other field then, but the transcoder
-- prints their empty values around it. Only the head of any other message is looked at.
local function failure_in(message)
  if message:find('^{"code":%d+,"message":') then return message end  -- the transcoder's own, before any message
  local at = 2
  while at do
    local status = message:match('^"error":({"code":.*%]})[,}]', at)
    if status then return status end
    at = message:match('^"%w+":"?[%u%d_]*"?,()', at) or message:match('^"%w+":[%[{][%]}],()', at)
      or message:match('^"%w+":false,()', at)
  end
end

local function append(out, message, as_event)
  local failure = failure_in(message)
  local cursor = as_event and not failure and message:match('^{"cursor":"(%d+)"')
  if cursor then out[#out + 1] = "id: " .. cursor .. "\n" end
  if as_event then out[#out + 1] = "data: " end
  out[#out + 1] = failure and '{"error":' or '{"result":'
  out[#out + 1] = failure or message
  out[#out + 1] = as_event and "}\n\n" or "}\n"
end

function envoy_on_response(response)
  local headers = response:headers()
  local status = headers:get(":status")
  if status == "401" then headers:replace("www-authenticate", "Bearer") end
  local noted = response:streamInfo():dynamicMetadata():get("sandlot")
  if not noted or status ~= "200" then return end

  local as_events = noted.stream == "events"
  if as_events then headers:replace("content-type", "text/event-stream") end
  headers:remove("content-length")
  headers:replace("cache-control", "no-store")
  headers:replace("x-accel-buffering", "no")  -- or an nginx in front holds the lines back
  if noted.stream == "finished" then return end
  -- The transcoder writes whole messages, so no line spans two chunks.
  for chunk in response:bodyChunks() do
    local text, out, at = chunk:getBytes(0, chunk:length()), {}, 1
    while at <= #text do
      local stop = text:find("\n", at, true) or #text + 1
      if stop > at then append(out, text:sub(at, stop - 1), as_events) end
      at = stop + 1
    end
    chunk:setBytes(table.concat(out))
  end
end
