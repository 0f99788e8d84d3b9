"""Watches which way each test of a program goes in eager, with no help from d2trace."""

import ast


class Sides(ast.NodeTransformer):
    """`program` is the class of `source`, changed so that it adds each side it takes to `taken`."""

    def __init__(self, source):
        self.tests, self.taken = 0, set()
        tree = ast.fix_missing_locations(self.visit(ast.parse(source)))
        names = {"__name__": __name__, "_went": self._went, "_counted": self._counted}
        exec(compile(tree, "<watched program>", "exec"), names)
        self.program = names["Program"]

    def _went(self, test, value):
        self.taken.add((test, bool(value)))
        return value

    def _counted(self, test, items):
        if len(items := list(items)) != 1:
            self._went(test, items)
        return items

    def _watched(self, test):
        self.tests += 1
        return ast.Call(ast.Name("_went", ast.Load()), [ast.Constant(self.tests), test], [])

    def visit_If(self, node):
        self.generic_visit(node)
        node.test = self._watched(node.test)
        return node

    visit_IfExp = visit_If

    def visit_For(self, node):
        """Its sides are no round, and several."""
        self.generic_visit(node)
        if "found" in ast.unparse(node.iter):
            self.tests += 1
            counted = [ast.Constant(self.tests), node.iter]
            node.iter = ast.Call(ast.Name("_counted", ast.Load()), counted, [])
        return node

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        node.values[:-1] = map(self._watched, node.values[:-1])
        return node
