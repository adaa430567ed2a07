"""Rewrites the code of a test for use outside its class and its runner."""

import ast
from collections.abc import Collection

_ASSERTIONS = {
    "assertEqual": "{} == {}",
    "assertNotEqual": "{} != {}",
    "assertTrue": "{}",
    "assertFalse": "not {}",
    "assertIs": "{} is {}",
    "assertIsNot": "{} is not {}",
    "assertIsNone": "{} is None",
    "assertIsNotNone": "{} is not None",
    "assertIn": "{} in {}",
    "assertNotIn": "{} not in {}",
    "assertIsInstance": "isinstance({}, {})",
    "assertLess": "{} < {}",
    "assertLessEqual": "{} <= {}",
    "assertGreater": "{} > {}",
    "assertGreaterEqual": "{} >= {}",
    **{f"assert{kind}Equal": "{} == {}" for kind in ("Dict", "List", "Tuple", "Set", "MultiLine")},
}
OWNERS = ("self", "cls")


class Plain(ast.NodeTransformer):
    """`self.x` becomes a variable, and unittest's assertions become `assert`. Messages and annotations go."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self._own_classes = 0
        """How many classes that the test itself defines are open. Their `self` is their own."""

    def variable(self, attribute: str) -> str:
        return f"the_{attribute}" if attribute in self._taken else attribute

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._own_classes += 1
        self.generic_visit(node)
        self._own_classes -= 1
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name = self._member(node)
        if name.startswith("assert") or name in ("fail", "addCleanup"):
            return ast.parse(f"unittest.TestCase().{name}", mode="eval").body
        return ast.Name(self.variable(name), node.ctx) if name else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        call = node.value
        if not isinstance(call, ast.Call):
            return self.generic_visit(node)
        if ast.unparse(call.func).startswith("super(") and not self._own_classes:
            # The set-up of each base class is written out already.
            return ast.Pass()
        form = _ASSERTIONS.get(self._member(call.func))
        if not form or len(call.args) < form.count("{}") or any(isinstance(each, ast.Starred) for each in call.args):
            return self.generic_visit(node)
        arguments = [f"({ast.unparse(self.visit(each))})" for each in call.args]
        return ast.parse(f"assert {form.format(*arguments)}").body[0]

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        is_subtest = self._member(getattr(node.items[0].context_expr, "func", node)) == "subTest"
        self.generic_visit(node)
        return node.body if is_subtest else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.msg = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if self._own_classes or not node.value:
            return self.generic_visit(node)
        return self.generic_visit(ast.Assign([node.target], node.value, lineno=node.lineno))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def _member(self, node: ast.AST) -> str:
        """The `x` of `self.x`, or nothing."""
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in OWNERS and not self._own_classes:
            return node.attr
        return ""
