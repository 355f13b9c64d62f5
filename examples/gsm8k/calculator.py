"""The agent's tool and its reward, for GSM8K's word problems."""

import ast
import operator
import re

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
OPERATORS |= {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}


def calculate(expression: str) -> str:
    """Work out a sum of numbers, + - * / and brackets.

    Args:
        expression: Such as 3*(4+5).
    """
    if len(expression) > 200:
        raise ValueError("it is over 200 characters long")
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.12g}"


def _value(node: ast.expr) -> float:
    """The model's text is untrusted, so it is never run: only these three kinds of node have a value."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")


def score(task: dict, messages: list[dict]) -> float:
    """The last number of the closing reply must be the one after the answer's ####."""
    said = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    numbers = re.findall(r"(?<![\d.])-?\d+(?:\.\d+)?", said.replace(",", ""))
    expected = float(task["answer"].rpartition("####")[2].replace(",", ""))
    return float(bool(numbers) and float(numbers[-1]) == expected)
