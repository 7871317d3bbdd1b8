"""Common ways of writing something that can be followed only when it is written another way."""

import ast
from dataclasses import dataclass
from typing import Any


def without_mode_tests(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Converting an image only if it has another mode gives what converting every image does."""
    found = list(statements)
    for at, statement in enumerate(statements):
        match statement:
            case ast.If(
                ast.Compare(ast.Attribute(ast.Name(name), "mode"), [ast.NotEq()], [mode]), [then], []
            ):
                converted = f"{name}.convert({ast.unparse(mode)})"
                following = [ast.unparse(each) for each in statements[at : at + 2][1:]]
                if ast.unparse(then) == f"{name} = {converted}" or (
                    ast.unparse(then) == f"return {converted}" and following == [f"return {name}"]
                ):
                    found[at] = then
    return found


def look_up_of_each(comprehension: ast.ListComp) -> tuple[ast.expr, ast.expr] | None:
    """The table and the keys of `[table[key] for key in keys]`."""
    match comprehension:
        case ast.ListComp(
            ast.Subscript(table, ast.Name(key)), [ast.comprehension(ast.Name(target), keys, [])]
        ) if key == target and not any(getattr(part, "id", None) == key for part in ast.walk(table)):
            return table, keys
    return None


@dataclass(frozen=True, eq=False)
class LookUpEach:
    table: dict[Any, Any]

    def __call__(self, keys: Any) -> list[Any]:
        return list(map(self.table.__getitem__, keys))
