-- Checks the keys of a JSON body and the names in a query against the API's messages. The transcoder drops
-- what it does not know, so a misspelt restriction would be no restriction, and the server could not tell.

local MESSAGES = require("envoy.routes").messages
local MAX_DEPTH = 100
local MAX_SHOWN = 100

local function refuse(reason, message)
  error({reason = reason, message = message}, 0)
end

local function shown(text)
  return '"' .. text:sub(1, MAX_SHOWN):gsub("[^ -~]", "?") .. '"'
end

local function edit_distance(a, b)
  local row = {}
  for j = 0, #b do row[j] = j end
  for i = 1, #a do
    local diagonal = row[0]
    row[0] = i
    for j = 1, #b do
      local replaced = diagonal + (a:byte(i) == b:byte(j) and 0 or 1)
      diagonal, row[j] = row[j], math.min(replaced, row[j] + 1, row[j - 1] + 1)
    end
  end
  return row[#b]
end

local function suggest(given, choices)
  local function plain(name) return (name:sub(1, MAX_SHOWN):lower():gsub("[_-]", "")) end
  local wanted, best, least = plain(given), nil, 0.5
  for _, choice in ipairs(choices) do
    local name = plain(choice)
    local unlikeness = edit_distance(wanted, name) / math.max(#wanted, #name)
    local is_part = #wanted > 2 and name:find(wanted, 1, true)
    if is_part then unlikeness = unlikeness / 2 end
    if unlikeness < least then best, least = choice, unlikeness end
  end
  return (best and "Did you mean " .. best .. "? " or "") .. "The choices are: " .. table.concat(choices, ", ") .. "."
end

-- `seen` has the fields that this object or query has given already.
local function find_field(message, name, path, kind, seen)
  local names = {}
  for _, field in ipairs(MESSAGES[message] or {}) do
    if name == field.json or name == field.proto then
      if seen and seen[field] then
        refuse("MALFORMED_REQUEST", "The " .. kind .. " " .. shown(path) .. " is given twice. Remove one.")
      end
      return field
    end
    names[#names + 1] = field.json
  end
  local remedy = #names > 0 and suggest(name, names) or "Leave it out."
  refuse("UNKNOWN_FIELD", "The " .. kind .. " " .. shown(path) .. " is unknown. " .. remedy)
end

-- A number is left to the server, which checks those of gRPC callers too.
local function check_enum(field, value, path)
  if value:find("^%-?%d+$") then return end
  for _, name in ipairs(field.values) do
    if name == value then return end
  end
  refuse("MALFORMED_REQUEST", shown(path) .. " cannot be " .. shown(value) .. ". " .. suggest(value, field.values))
end

-- JSON ----------------------------------------------------------------------------------------------------
-- This follows the structure only, and copies no value but an enum's. The transcoder judges the values.

local function refuse_syntax(at)
  refuse("MALFORMED_REQUEST", "The body is not JSON: see byte " .. at .. ". Keys and text go in double quotes.")
end

local function next_token(text, at)
  at = text:find("[^ \t\r\n]", at) or #text + 1
  return text:sub(at, at), at
end

local function after_string(text, start)
  local BACKSLASH, at = 92, start
  while true do
    at = text:find('"', at + 1, true) or refuse_syntax(start)
    local before = at - 1
    while text:byte(before) == BACKSLASH do before = before - 1 end
    if (at - before) % 2 == 1 then return at + 1 end
  end
end

-- The API's names are ASCII, so no other escape can be part of one.
local function name_at(text, start, stop)
  local name = text:sub(start + 1, math.min(stop - 2, start + 6 * MAX_SHOWN))
  return (name:gsub("\\u00([2-7]%x)", function(hex) return string.char(tonumber(hex, 16)) end))
end

-- Returns the position after the value.
local function check_value(text, at, field, path, depth)
  local first
  first, at = next_token(text, at)
  if first == '"' then
    local stop = after_string(text, at)
    if field.values then check_enum(field, name_at(text, at, stop), path) end
    return stop
  end
  local closing = (first == "{" and "}") or (first == "[" and "]")
  if not closing then return text:match("^[%w.+-]+()", at) or refuse_syntax(at) end
  if depth > MAX_DEPTH then refuse("MALFORMED_REQUEST", "The body is nested too deeply. See /openapi.json.") end
  if first == "[" and not field.repeated or first == "{" and not (field.message or field.map) then
    local what = path == "" and "The body" or shown(path)
    refuse("MALFORMED_REQUEST", what .. " cannot be " .. (first == "[" and "a list" or "an object") .. ". See /openapi.json.")
  end

  local seen, index = {}, 0
  local token
  token, at = next_token(text, at + 1)
  while token ~= closing do
    local inner, inner_path = field, nil
    if first == "[" then
      inner_path, index = path .. "[" .. index .. "]", index + 1
    else
      if token ~= '"' then refuse_syntax(at) end
      local stop = after_string(text, at)
      local key = name_at(text, at, stop)
      inner_path = path == "" and key or path .. "." .. key
      inner = field.map or find_field(field.message, key, inner_path, "key", seen)
      seen[inner] = true
      token, at = next_token(text, stop)
      if token ~= ":" then refuse_syntax(at) end
      at = at + 1
    end
    token, at = next_token(text, check_value(text, at, inner, inner_path, depth + 1))
    if token == "," then
      token, at = next_token(text, at + 1)
    elseif token ~= closing then
      refuse_syntax(at)
    end
  end
  return at + 1
end

local function check_body(message, text)
  if next_token(text, 1) == "" then return end
  local rest, at = next_token(text, check_value(text, 1, {message = message}, "", 1))
  if rest ~= "" then refuse_syntax(at) end
end

-- Queries -------------------------------------------------------------------------------------------------

local function check_query(message, query)
  local seen = {}
  for parameter in query:gmatch("[^&]+") do
    local path, equals, value = parameter:match("^([^=]*)(=?)(.*)")
    local field = {message = message}
    for name in (path .. "."):gmatch("([^.]*)%.") do
      field = find_field(field.message, name, path, "query parameter", seen)
    end
    if equals == "" then
      refuse("MALFORMED_REQUEST", "The query parameter " .. shown(path) .. " has no value. Write NAME=VALUE.")
    end
    if field.values then check_enum(field, value, path) end
    seen[field] = not field.repeated
  end
end

-- Returns the refusal, as a reason and a message, if there is one.
return function(call, query, body)
  local passed, refusal = pcall(function()
    check_query(call.request, query)
    check_body(call.json_body, body)
  end)
  if passed then return nil end
  -- Envoy lets a request through when its script fails, so any failure has to become a refusal.
  if type(refusal) == "table" then return refusal end
  return {reason = "MALFORMED_REQUEST", message = "The request's fields could not be checked."}
end
