-- Plays one scenario with several projects, a buffer without a name, or a server that dies.
-- nvim --clean --headless -n -l neovim_workspaces.lua CONFIG FILE SCENARIO ARGUMENT REPORT
local config, file, scenario, argument, report = unpack(arg)
local waits = dofile(vim.fs.joinpath(vim.fs.dirname(arg[0]), "neovim_waits.lua"))
local wait_for, wait_for_findings = waits.wait_for, waits.wait_for_findings
local seen, messages = {}, waits.messages

local function wait_for_message(text)
  local function find() return vim.iter(messages):find(function(each) return each:find(text, 1, true) end) end
  wait_for("a message with " .. text, function() return find() ~= nil end)
  return find()
end

local function wait_for_hint()
  local function hints() return vim.lsp.inlay_hint.get({ bufnr = 0 }) end
  wait_for("a hint", function() return #hints() > 0 end)
  return hints()[1].inlay_hint.label
end

local scenarios = {}

function scenarios.projects(other)
  for _, name in ipairs({ file, other }) do
    vim.cmd.edit(name)
    seen[name] = wait_for_hint()
  end
  vim.cmd.edit(file)
  wait_for_findings(1)
  seen.findings = #vim.diagnostic.get()
end

function scenarios.added_folder(other)
  vim.cmd.edit(file)
  wait_for_findings(1)
  local client = vim.lsp.get_clients({ bufnr = 0 })[1]
  vim.lsp.buf.add_workspace_folder(vim.fs.abspath(vim.fs.dirname(other)))
  vim.cmd.edit(other)
  seen.hint = wait_for_hint()
  seen.is_same_server = vim.lsp.get_clients({ bufnr = 0 })[1] == client
end

function scenarios.unnamed(name)
  vim.api.nvim_buf_set_lines(0, 0, -1, true, vim.fn.readfile(file))
  vim.bo.filetype = "python"
  seen.advice = wait_for_message("without a name")
  vim.cmd.write(name)
  vim.cmd.edit()
  wait_for_findings(1)
  seen.findings = #vim.diagnostic.get()
end

function scenarios.crash(edit)
  vim.cmd.edit(file)
  wait_for_findings(1)
  vim.cmd(edit)
  local server = vim.api.nvim_get_proc_children(vim.fn.getpid())[1]
  vim.uv.kill(server, "sigkill")
  seen.told = wait_for_message("gradsight")
  wait_for_findings(0)
  vim.lsp.enable("gradsight")
  wait_for_findings(1)
  seen.line = vim.diagnostic.get(0)[1].lnum + 1
  vim.cmd("GradsightFlow")
  wait_for("the flow", function()
    return vim.fn.getbufoneline(vim.fn.winbufnr(vim.fn.winnr("j")), 1):find("backward of") ~= nil
  end)
end

vim.notify = function(message) table.insert(messages, message) end
vim.lsp.handlers["window/showMessage"] = function(_, shown) vim.notify(shown.message) end
dofile(config)
scenarios[scenario](argument)
vim.fn.writefile({ vim.json.encode(seen) }, report)
