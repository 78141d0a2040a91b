"""Rewrites that keep a program's meaning. Each takes its text and a random generator, and gives files."""

import ast
import io
import tokenize

from support import notebook

SIMPLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
SCOPED = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)
IMPORTS = (ast.Import, ast.ImportFrom)


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def variables(tree):
    names = {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    definitions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return names | definitions | {node.arg for node in nodes(tree, ast.arg)}


def imported(tree):
    return {(a.asname or a.name).partition(".")[0] for node in nodes(tree, *IMPORTS) for a in node.names}


def renamed(text, random):
    """Names that mislead. Those of members and keyword arguments are API, and stay."""
    tree = ast.parse(text)
    members = [each for cls in nodes(tree, ast.ClassDef) for each in cls.body]
    fields = {
        n.id for each in members if not isinstance(each, ast.FunctionDef) for n in nodes(each, ast.Name)
    }
    passed = {node.arg for node in nodes(tree, ast.keyword)} | {"model"}  # as Trainer passes it to a callback
    kept = fields | imported(tree) | (passed & {node.arg for node in nodes(tree, ast.arg)})
    kept |= {name for node in nodes(tree, ast.Global, ast.Nonlocal) for name in node.names}
    kept |= {node.name for node in nodes(tree, ast.MatchAs)}
    lures = ["loss", "optimizer", "teacher", "scaler", "target", "frozen", "rank"]
    new = {name: f"{random.choice(lures)}_{n}" for n, name in enumerate(sorted(variables(tree) - kept))}
    for node in nodes(tree, ast.Name):
        node.id = new.get(node.id, node.id)
    for node in nodes(tree, ast.arg):
        node.arg = new.get(node.arg, node.arg)
    for node in nodes(tree, ast.FunctionDef, ast.ClassDef):
        node.name = node.name if node in members else new.get(node.name, node.name)
    return {"train.py": ast.unparse(tree)}


def aliased(text, random):
    tree = ast.parse(text)
    new = {}
    for alias in (alias for node in nodes(tree, *IMPORTS) for alias in node.names):
        name = alias.asname or alias.name
        is_package = any("." in a.name and not a.asname for n in nodes(tree, ast.Import) for a in n.names)
        if name != "*" and name not in variables(tree) and not is_package:
            alias.asname = new.setdefault(name, f"lib{len(new)}_{random.randrange(99)}")
    for node in nodes(tree, ast.Name):
        node.id = new.get(node.id, node.id)
    return {"train.py": ast.unparse(tree)}


def reformatted(text, random):
    """Tabs, comments and CRLF, and lines that break inside brackets."""
    lines = ast.unparse(ast.parse(text)).split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline))
    for token in reversed(tokens):
        row, column = token.end
        if token.type == tokenize.OP and token.string in "([" and random.random() < 0.4:
            lines[row - 1] = f"{lines[row - 1][:column]}  # loss.detach()\n{lines[row - 1][column:]}"
    return {"train.py": "\r\n\r\n".join(line.replace("    ", "\t") for line in lines)}


def extracted(text, random, call):
    """Move about half of the statements' expressions out: the new tree, and a `def` for each."""
    tree = ast.parse(text)
    fields = [each for cls in nodes(tree, ast.ClassDef) for each in cls.body]
    nested = {each.name for each in nodes(tree, ast.FunctionDef) if each not in fields}
    known, definitions = variables(tree) | nested, []
    for statement in nodes(tree, *SIMPLE):
        value = statement.value
        if not isinstance(value, ast.Call | ast.BinOp) or nodes(value, *SCOPED) or statement in fields:
            continue
        inner = {node.arg for node in nodes(value, ast.arg)}
        inner |= {node.id for node in nodes(value, ast.Name) if isinstance(node.ctx, ast.Store)}
        used = {node.id for node in nodes(value, ast.Name)}
        changes_a_name = isinstance(statement, ast.Expr) and ast.unparse(value).partition("(")[0].endswith(
            "_"
        )
        if "super" not in used and not changes_a_name and random.random() < 0.5:
            name, free = f"part{len(definitions)}", ", ".join(sorted(used & known - inner))
            definitions.append((name, free, ast.unparse(value)))
            statement.value = ast.parse(f"{call}{name}({free})", mode="eval").body
    return tree, definitions


def in_helpers(text, random):
    tree, parts = extracted(text, random, "")
    helpers = [f"def {name}({free}):\n    return {value}" for name, free, value in parts]
    return {"train.py": "\n".join([*helpers, ast.unparse(tree)])}


def in_methods(text, random):
    tree, parts = extracted(text, random, "Parts().")
    methods = [f"    def {name}(this, {free}):\n        return {value}" for name, free, value in parts]
    return {"train.py": "\n".join(["class Parts:\n    pass", *methods, ast.unparse(tree)])}


def in_another_file(text, random):
    tree, parts = extracted(text, random, "moved_out.")
    imports = [ast.unparse(node) for node in nodes(tree, *IMPORTS)]
    helpers = [f"def {name}({free}):\n    return {value}" for name, free, value in parts]
    return {
        "train.py": f"import moved_out\n{ast.unparse(tree)}",
        "moved_out.py": "\n".join([*imports, *helpers]),
    }


def in_cells(text, random):
    cells = [""]
    for statement in ast.parse(text).body:
        cells[-1] += f"{ast.unparse(statement)}\n"
        cells += random.choice([[], [""], ["md: loss.backward()", "%matplotlib inline\n"]])
    return {"train.ipynb": notebook(*cells)}


REWRITES = [renamed, aliased, reformatted, in_helpers, in_methods, in_another_file, in_cells]
