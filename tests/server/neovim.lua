-- Edits train.py, hovers, takes the last code action, and prints what it saw.
if vim.fn.has("nvim-0.11") == 0 then os.exit(11) end
local PATIENCE = 120000
dofile("init.lua")
vim.cmd("filetype on | edit train.py")

local function found() return vim.diagnostic.get(0)[1] end
assert(vim.wait(PATIENCE, found))
vim.api.nvim_buf_set_text(0, 6, 0, 6, 0, { "'🙂'; " })
local before = found().col
assert(vim.wait(PATIENCE, function() return found().col > before end))
local first = found()
local underlined = vim.api.nvim_buf_get_text(0, first.lnum, first.col, first.end_lnum, first.end_col, {})[1]

local client = vim.lsp.get_clients()[1]
local place = { textDocument = { uri = vim.uri_from_bufnr(0) }, position = { line = 5, character = 1 } }
local hover = client:request_sync("textDocument/hover", place, PATIENCE).result.contents.value

vim.api.nvim_win_set_cursor(0, { 7, 0 })
vim.ui.select = function(actions, _, choose) choose(actions[#actions]) end
vim.lsp.buf.code_action({ context = { only = { "quickfix" } } })
assert(vim.wait(PATIENCE, function() return not found() end))

local lines = vim.api.nvim_buf_get_lines(0, 0, -1, true)
io.stdout:write(vim.json.encode({ code = first.code, underlined = underlined, hover = hover, lines = lines }))
