-- Plays one scenario on a file, as a user would, and reports what was seen.
-- nvim --clean --headless -n -l neovim_session.lua CONFIG FILE SCENARIO ARGUMENT REPORT
local config, file, scenario, argument, report = unpack(arg)
local waits = dofile(vim.fs.joinpath(vim.fs.dirname(arg[0]), "neovim_waits.lua"))
local wait_for, wait_for_findings = waits.wait_for, waits.wait_for_findings
local seen, messages = {}, waits.messages

local function go_to(text)
  assert(vim.fn.search("\\V" .. text, "cw") > 0, "the buffer lacks " .. text)
end

local function hover(text)
  go_to(text)
  vim.lsp.buf.hover()
  wait_for("the hover", function() return vim.b.lsp_floating_preview ~= nil end)
  local window = vim.b.lsp_floating_preview
  local lines = vim.api.nvim_buf_get_lines(vim.api.nvim_win_get_buf(window), 0, -1, true)
  vim.api.nvim_win_close(window, true)
  return table.concat(lines, "\n")
end

local function wait_for_hint(text)
  wait_for("a hint with " .. text, function()
    return vim.inspect(vim.lsp.inlay_hint.get({ bufnr = 0 })):find(text, 1, true) ~= nil
  end)
end

local function apply_first_fix(diagnostic)
  vim.api.nvim_win_set_cursor(0, { diagnostic.lnum + 1, 0 })
  vim.ui.select = function(items, _, choose) choose(items[1]) end
  vim.lsp.buf.code_action({ apply = true })
  wait_for("the fix", function() return vim.bo.modified end)
  wait_for_findings(0)
end

-- Neovim shows a message that has buttons as a list to choose from. This presses the first, if it is wanted.
local function select(choose_item, wants_button)
  vim.ui.select = function(items, options, choose)
    if options.kind ~= "lsp_message" then return choose(choose_item(items, options)) end
    table.insert(messages, options.prompt)
    seen.button = items[1].title
    choose(wants_button and items[1] or nil)
  end
end

-- The message that the probe ends with.
local function probe(start)
  local before = #messages
  start()
  wait_for("the probe", function() return #messages > before end)
  return messages[#messages]
end

local function run_lens(title)
  local function lenses() return vim.lsp.codelens.get(not vim.lsp.codelens.enable and 0 or { bufnr = 0 }) end
  if vim.lsp.codelens.enable then vim.lsp.codelens.enable(true) else vim.lsp.codelens.refresh() end
  wait_for("the lens", function() return #lenses() > 0 end)
  go_to("loss.backward")
  select(function(items, options)
    return vim.iter(items):find(function(item) return options.format_item(item):find(title, 1, true) end)
  end, true)
  vim.lsp.codelens.run()
end

local scenarios = {}

function scenarios.fix(hovered)
  local found = wait_for_findings(1)
  seen.code = found.code
  seen.underlined = vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})
  seen.hover = hover(hovered)
  apply_first_fix(found)
  vim.cmd.write()
end

function scenarios.probe()
  seen.from_lens = probe(function()
    run_lens("Probe")
    wait_for("the run", function() return vim.g.gradsight_status ~= nil end)
    vim.cmd.edit("other.py")
  end)
  seen.status = vim.g.gradsight_status
  wait_for("the jump", function() return vim.fn.bufname() == file end)
  seen.line = vim.api.nvim_get_current_line()
  local found = wait_for_findings(1)
  seen.code, seen.finding = found.code, found.message
  seen.hover = hover("loss = ")
  wait_for_hint("observed")
  apply_first_fix(found)
  seen.from_command = probe(function() vim.cmd("GradsightProbe") end)
end

function scenarios.try_fixes(title)
  vim.api.nvim_win_set_cursor(0, { wait_for_findings(1).lnum + 1, 0 })
  select(function(items) return vim.iter(items):find(function(item) return item.action.title == title end) end)
  seen.message = probe(vim.lsp.buf.code_action)
  vim.ui.select = function(items) seen.first = items[1].action.title end
  vim.lsp.buf.code_action()
  wait_for("the actions", function() return seen.first ~= nil end)
end

function scenarios.flow(substitution)
  local code = vim.api.nvim_get_current_win()
  local function tree()
    return table.concat(vim.fn.getbufline(vim.fn.winbufnr(vim.fn.winnr("j")), 1, "$"), "\n")
  end
  local function wait_for_tree(before)
    wait_for("the tree", function() return tree():find("backward of") and tree() ~= before end)
    return tree()
  end
  run_lens("Show the flow")
  seen.from_lens = wait_for_tree()
  vim.cmd(substitution)
  seen.edited = wait_for_tree(seen.from_lens)
  vim.cmd.only()
  vim.cmd("GradsightFlow")
  seen.from_command = wait_for_tree()
  vim.cmd.wincmd("j")
  go_to("real_loss (")
  vim.api.nvim_feedkeys("\r", "x", false)
  seen.line = vim.api.nvim_get_current_win() == code and vim.api.nvim_get_current_line()
end

function scenarios.call(expression)
  seen.message = probe(function() vim.cmd("GradsightProbe " .. expression) end)
end

function scenarios.cancel(started)
  vim.cmd("GradsightProbe")
  wait_for("the run", function() return vim.g.gradsight_status == started end)
  vim.cmd("GradsightProbe!")
  wait_for("its end", function() return vim.g.gradsight_status ~= started end)
  seen.status = vim.g.gradsight_status
end

-- Presses the button of each probe's message, and types the next value at the prompt.
function scenarios.settings(values)
  local fetches, give_settings = 0, vim.lsp.handlers["workspace/configuration"]
  vim.lsp.handlers["workspace/configuration"] = function(...)
    fetches = fetches + 1
    return give_settings(...)
  end
  local function change_settings(action)
    local before = fetches
    action()
    wait_for("the server to fetch the settings", function() return fetches > before end)
  end
  hover("loss = ")
  select(nil, true)
  change_settings(function() vim.cmd("GradsightSet interpreter /no/such/python") end)
  for _, value in ipairs(vim.json.decode(values)) do
    vim.ui.input = function(_, confirm) confirm(value) end
    change_settings(function() vim.cmd("GradsightProbe") end)
  end
  probe(function() vim.cmd("GradsightProbe") end)
  seen.messages = messages
end

function scenarios.package(staged)
  hover("loss = ")
  assert(vim.uv.fs_rename(staged, "nets"))
  seen.finding = wait_for_findings(1).message
  seen.hover = hover("backward")
end

function scenarios.rules(errors)
  vim.notify = function(message) table.insert(messages, message) end
  wait_for_findings(1)
  seen.pages = {}
  for _, pasted in ipairs(vim.json.decode(errors)) do
    vim.cmd("GradsightExplain " .. pasted)
    wait_for("a page", function() return vim.fn.bufname() ~= file or #messages > 0 end)
    seen.pages[pasted] = table.remove(messages) or vim.fn.getline(1)
    if vim.fn.bufname() ~= file then vim.cmd.close() end
  end
  seen.names = vim.fn.getcompletion("GradsightSet ignore ", "cmdline")
  vim.cmd("GradsightSet ignore " .. vim.fn.getcompletion("GradsightSet ignore non-sc", "cmdline")[1])
  wait_for_findings(0)
end

function scenarios.on_save(substitution)
  local original = vim.fn.readfile(file)
  wait_for_findings(1)
  vim.cmd(substitution)
  seen.hover = hover("loss = ")
  vim.wait(400) -- well past the server's pause after an edit
  seen.before_saving = #vim.diagnostic.get(0)
  vim.cmd.write()
  wait_for_findings(0)
  vim.fn.writefile(original, file)
  vim.uv.fs_utime(file, os.time() + 10, os.time() + 10)
  vim.cmd.checktime()
  seen.reloaded = wait_for_findings(1).code
end

vim.lsp.handlers["window/showMessage"] = function(_, shown) table.insert(messages, shown.message) end
dofile(config)
vim.cmd.edit(vim.fn.fnameescape(file))
wait_for("the server", function() return vim.fn.exists(":GradsightProbe") == 2 end)
scenarios[scenario](argument)
vim.fn.writefile({ vim.json.encode(seen) }, report)
