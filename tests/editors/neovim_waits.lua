-- What the scenarios wait for. `messages` collects what the user is told, and a timeout quotes it.
local waits = { messages = {} }

function waits.wait_for(what, condition)
  assert(vim.wait(90000, condition, 20), "timed out waiting for " .. what .. " " .. vim.inspect(waits.messages))
end

function waits.wait_for_findings(count)
  waits.wait_for(count .. " diagnostics", function() return #vim.diagnostic.get(0) == count end)
  return vim.diagnostic.get(0)[1]
end

return waits
