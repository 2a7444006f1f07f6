"""Notebooks, as VS Code sends them."""

from lsprotocol import types

from lsp_editor import codes, editing

NON_SCALAR = ["non-scalar-backward"]
SET_UP = "%matplotlib inline\n!pip install torch\nimport torch\nfrom torch import nn\nmodel = nn.Linear(4, 3)"
NONE = 'await ready()\ncriterion = nn.CrossEntropyLoss(reduction="none")'
MEAN = "criterion = nn.CrossEntropyLoss()\n"
STEP = 'loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))\né = "😀"; loss.backward()'


def cell(name):
    return f"vscode-notebook-cell:/n.ipynb#{name}"


class Notebook:
    def __init__(self, editor, uri, **texts):
        self.editor, self.uri, self.version = editor, uri, 1
        document = types.NotebookDocument(uri, "jupyter-notebook", 1, self._cells(texts))
        editor.client.notebook_document_did_open(
            types.DidOpenNotebookDocumentParams(document, self._items(texts))
        )

    def splice(self, start, count, names=(), opened=None, closed=()):
        array = types.NotebookCellArrayChange(start, count, self._cells(names))
        gone = [types.TextDocumentIdentifier(cell(name)) for name in closed]
        self._change(
            structure=types.NotebookDocumentCellChangeStructure(array, self._items(opened or {}), gone)
        )

    def replace(self, name, old, new):
        editor, uri = self.editor, cell(name)
        start = editor.at(uri, old)
        span = types.Range(start, types.Position(start.line, start.character + len(old)))
        editor.buffers[uri] = editor.buffers[uri].replace(old, new, 1)
        editor.versions[uri] += 1
        identifier = types.VersionedTextDocumentIdentifier(editor.versions[uri], uri)
        changes = [types.TextDocumentContentChangePartial(range=span, text=new)]
        self._change(text_content=[types.NotebookDocumentCellContentChanges(identifier, changes)])

    def close(self):
        params = types.DidCloseNotebookDocumentParams(types.NotebookDocumentIdentifier(self.uri), [])
        self.editor.client.notebook_document_did_close(params)

    def _change(self, **cells):
        self.version += 1
        identifier = types.VersionedNotebookDocumentIdentifier(self.version, self.uri)
        change = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(**cells))
        self.editor.client.notebook_document_did_change(
            types.DidChangeNotebookDocumentParams(identifier, change)
        )

    def _cells(self, names):
        kinds = types.NotebookCellKind
        return [types.NotebookCell(kinds.Markup if n == "prose" else kinds.Code, cell(n)) for n in names]

    def _items(self, texts):
        for name, text in texts.items():
            self.editor.buffers[cell(name)], self.editor.versions[cell(name)] = text, 1
        return [
            types.TextDocumentItem(cell(name), "markdown" if name == "prose" else "python", 1, text)
            for name, text in texts.items()
        ]


async def test_diagnostics_hover_hints_and_fixes_land_in_their_cell(tmp_path):
    async with editing(tmp_path) as editor:
        assert editor.capabilities.notebook_document_sync is not None
        notebook = Notebook(
            editor, editor.uri("n.ipynb"), prose="# A (title", set_up=SET_UP, none=NONE, step=STEP
        )
        (found,) = await editor.diagnostics(cell("step"))
        assert editor.covered(cell("step"), found.range) == "loss.backward()"
        (related,) = found.related_information
        assert editor.covered(cell("none"), related.location.range).startswith("nn.CrossEntropyLoss")
        assert related.location.uri == cell("none")
        assert [editor.shown(cell(name)) for name in ("prose", "set_up", "none")] == [None, [], []]

        hover = await editor.hover(cell("step"), found.range.start)
        assert editor.covered(cell("step"), hover.range) == "loss"
        assert "line 2 of cell 3" in hover.contents.value
        assert await editor.hover(cell("none"), types.Position(3, 0)) is None, "that would be the next cell"
        assert await editor.hover(cell("prose"), types.Position(0, 0)) is None
        assert await editor.hints(cell("step")) == [("loss", "(8,) · none")]
        assert (await editor.hints(cell("none")), await editor.lenses(cell("none"))) == ([], [])
        assert [lens.range for lens in await editor.lenses(cell("step"))] == [found.range]

        mean, _, reduction, silence = await editor.actions(cell("step"), found.range.start)
        assert editor.edited(cell("step"), mean) == STEP.replace("loss.back", "loss.mean().back")
        assert editor.edited(cell("none"), reduction) == NONE.replace("none", "mean")
        assert editor.edited(cell("step"), silence) == STEP + "  # gradsight: ignore[non-scalar-backward]"

        notebook.replace("step", ".backward", ".mean().backward")
        assert await editor.diagnostics(cell("step")) == []
        notebook.replace("step", ".mean()", "")
        assert codes(await editor.diagnostics(cell("step"))) == NON_SCALAR

        notebook.close()
        await editor.shows(cell("step"), [])


async def test_diagnostics_follow_cells_that_move_come_and_go(tmp_path):
    async with editing(tmp_path) as editor:
        notebook = Notebook(
            editor, "untitled:Untitled-1.ipynb?jupyter-notebook", set_up=SET_UP, none=NONE, step=STEP
        )
        await editor.shows(cell("step"), NON_SCALAR)
        notebook.splice(2, 0, ["mean"], opened={"mean": MEAN})
        await editor.shows(cell("step"), [])
        notebook.splice(1, 2, ["mean", "none"])
        (found,) = await editor.shows(cell("step"), NON_SCALAR)
        assert editor.covered(cell("step"), found.range) == "loss.backward()"
        notebook.splice(3, 1, closed=["step"])
        await editor.shows(cell("step"), [])
        assert await editor.hover(cell("step"), types.Position(0, 0)) is None
        notebook.splice(0, 3, closed=["set_up", "mean", "none"])
        await editor.settled()
        notebook.splice(0, 0, ["all"], opened={"all": f"{SET_UP}\n{NONE}\n{STEP}"})
        await editor.shows(cell("all"), NON_SCALAR)
