"""What a kernel knows of its tensors: a row of integers for each, and their cut into chunks."""

from collections.abc import Sequence

import numpy as np

# Columns. From GRAD on they are addresses; the rule's state follows PARAM.
NUMEL, FIRST_CHUNK, GROUP, SEED, IS_NEW, GRAD, PARAM = range(7)

ABSENT = 1 << 62  # in place of a gradient's address; 0 is the address of an empty tensor


class Table:
    """The rows, and the options of their groups, in one buffer that goes to a device at once."""

    def __init__(
        self, numels: Sequence[int], width: int, groups: int, numbers: int, chunk: int
    ) -> None:
        cells = len(numels) * width
        self.buffer = np.zeros(cells + groups * numbers, np.int64)
        self.rows = self.buffer[:cells].reshape(-1, width)
        self.numbers = self.buffer[cells:].view(np.float64)
        self.rows[:, NUMEL] = numels
        chunks = -(-self.rows[:, NUMEL] // chunk)
        self.rows[:, FIRST_CHUNK] = np.cumsum(chunks) - chunks
        self.owners = np.repeat(np.arange(len(numels), dtype=np.int64), chunks)  # each chunk's row
        self.changed = True  # since a backend last copied the buffer
