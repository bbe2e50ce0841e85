"""Which state holds weights. Three bits of mantissa serve a moment, but would ruin those."""

from collections.abc import Mapping

from torchgd.compiler.code import REDUCTIONS
from torchgd.compiler.columns import PARAM
from torchgd.language.values import Value


def holding_weights(
    results: Mapping[str, Value], columns: Mapping[str, int], p: Value, g: Value
) -> set[str]:
    """The entries whose new elements come from the parameter's, or from those of such an entry.

    A reduction does not count, and neither does weight decay, `g + k * p`.
    """
    reads = {name: _columns_behind(value, p, g) for name, value in results.items()}
    found, sources = set[str](), {PARAM}
    while more := {name for name in reads.keys() - found if reads[name] & sources}:
        found |= more
        sources |= {columns[name] for name in more}
    return found


def _columns_behind(result: Value, p: Value, g: Value) -> set[int]:
    pending, seen, columns = [result], set[int](), set[int]()
    while pending:
        value = pending.pop()
        if id(value) in seen or value.op in REDUCTIONS or _is_decay(value, p, g):
            continue
        seen.add(id(value))
        pending += value.args
        if value.op == "load":
            columns.add(value.detail)
    return columns


def _is_decay(value: Value, p: Value, g: Value) -> bool:
    return value.op == "add" and any(
        first is g and term.op == "mul" and term.args[1] is p and not term.args[0].axes
        for first, term in (value.args, value.args[::-1])
    )
