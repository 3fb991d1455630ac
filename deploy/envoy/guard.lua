-- Refuses a foreign Host (DNS rebinding) or Origin (another site's page) before any RPC runs. CORS alone
-- would only hide the reply. The allow-lists are the route's metadata, in envoy.yaml.

local function host_allowed(authority, allowed)
  local name = authority:gsub(":%d+$", "")
  for _, entry in ipairs(allowed) do
    local suffix = entry:match("^%*(%..+)")
    if entry == "*" or entry == name or entry == authority or (suffix and name:sub(-#suffix) == suffix) then
      return true
    end
  end
  return false
end

-- An orchestrator asks for /healthz by an address that nobody knows beforehand. Rebinding needs a name.
local function is_probe(authority, path)
  return path == "/healthz" and (authority:find("^[%d.]+:?%d*$") or authority:find("^%[[%x:.]+%]:?%d*$"))
end

local function origin_allowed(origin, scheme, authority, allowed)
  -- The page is https and the request is not where a proxy in front has ended TLS.
  if origin == scheme .. "://" .. authority or origin == "https://" .. authority then return true end
  for _, entry in ipairs(allowed) do
    if entry == "*" or entry == origin then return true end
  end
  return false
end

local function refusal(request)
  local headers, lists = request:headers(), request:metadata()
  local authority, origin = headers:get(":authority"):lower(), headers:get("origin")
  if not host_allowed(authority, lists:get("hosts")) and not is_probe(authority, headers:get(":path")) then
    return "The host " .. authority .. " is not allowed. Add it to http.allowed_hosts."
  end
  if origin and not origin_allowed(origin:lower(), headers:get(":scheme"), authority, lists:get("origins")) then
    return "The origin " .. origin .. " is not allowed. Add it to http.allowed_origins."
  end
end

function envoy_on_request(request)
  -- Envoy lets a request through when its script fails, so a failure has to become a refusal.
  local checked, why = pcall(refusal, request)
  if not checked then why = "The Host and Origin headers could not be checked." end
  if why then request:respond({[":status"] = "403"}, why) end
end
