"""Code with block maxima as two loops over a block: one finds them, and the other uses them."""

from typing import NamedTuple

from torchgd.compiler.code import Code


class Phases(NamedTuple):
    """Positions in the code, in the order in which they run."""

    before: list[int]  # once a block
    first: list[int]
    maxima: list[int]
    spilled: list[int]  # what the first loop leaves on the stack
    between: list[int]  # once a block
    second: list[int]

    @classmethod
    def of(cls, code: Code) -> "Phases":
        varying = [position for position, i in enumerate(code) if i.per_element]
        maxima = [position for position in varying if code[position].op == "block_max"]
        late, per_block = set(maxima), set(maxima)
        for position in varying:
            op, _, args, _, _ = code[position]
            finer = {arg for arg in args if code[arg].per_element}
            if finer & late:
                late.add(position)
            is_arithmetic = finer and op not in ("store", "sum", "amax")
            if op == "block_load" or (is_arithmetic and finer <= per_block):
                per_block.add(position)

        # Integer arithmetic costs less to repeat than to keep.
        second, spilled = late - per_block, set[int]()
        for position in reversed(varying):
            op, dtype, args, _, _ = code[position]
            is_costly = dtype.is_floating_point or op in ("bitcast", "load")
            if position in second and is_costly and position not in late:
                spilled.add(position)
            elif position in second:
                second |= {arg for arg in args if code[arg].per_element} - per_block
        return cls(
            before=sorted(per_block - late),
            first=sorted({*varying} - per_block - late),
            maxima=maxima,
            spilled=sorted(spilled),
            between=sorted((per_block & late) - {*maxima}),
            second=sorted(second - spilled),
        )
