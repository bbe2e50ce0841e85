"""The check of every tensor on every step, in machine code.

It walks Python's objects through CPython's stable ABI, and asks torch's stable C interface about
each tensor. A tensor's *form* is a hash of all that Python's checks looked at, its storage's size
included. The scan vouches for nothing by itself: it only says whether a form is as recorded.
"""

import ctypes
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from torchgd import compat
from torchgd.backends.cpu import native
from torchgd.backends.cpu.native import call, call_for_int, words
from torchgd.runtime import sharding
from torchgd.runtime.ledger import GRADS_MOVED, OTHER_ROWS, WRITTEN_MOVED

PYTHON_FUNCTIONS = (
    *("PyList_GetItem", "PyList_Append", "PyTuple_Size", "PyTuple_GetItem", "PyDict_GetItem"),
    *("PyDict_Next", "PyObject_GetAttr", "PyErr_Clear", "Py_DecRef"),
)

# The words of a job: functions, in the order of PYTHON_FUNCTIONS and compat.SHIM_GETTERS,
LIST_ITEM, APPEND, TUPLE_SIZE, TUPLE_ITEM, DICT_ITEM, DICT_NEXT = range(6)
ATTRIBUTE, CLEAR_ERROR, RELEASE = range(6, 9)
DIM, SIZES, STRIDES, DTYPE, DEVICE_INDEX, STORAGE_OFFSET, STORAGE_SIZE, DATA = range(9, 17)
# what tells a plain tensor,
HANDLE, KEY_SET, PLAIN_KEYS, TENSOR, PARAMETER, DTENSOR, LOCAL_NAME, NONE = range(17, 25)
# the objects to walk, the ledger's arrays,
PARAMS, GRADS, STATES, NAMES, HELD, COUNT, RECORDS = range(25, 32)
WIDTH, FORMS, ADDRESSES, HAS_GRAD, SUSPECTS = range(32, 37)
# the results, and cells for what C functions return through pointers.
SUSPECT_COUNT, NEWS, OUT, PLACE, NEXT_PLACE, KEY, VALUE, JOB_SIZE = range(37, 45)

MIX = 0x2545F4914F6CDD1D
TYPE_WORD = object.__basicsize__ // 8 - 1  # an object's header ends with its type


@numba.njit
def describe(address: int, tensor: int) -> tuple[int, int]:
    """A tensor's form and the address of its data. Form 0 is anything but a plain tensor."""
    job, out = words(address), address + 8 * OUT
    if tensor == 0:
        return 0, 0
    form = kind = words(tensor)[TYPE_WORD]
    if kind == job[DTENSOR]:
        tensor = call(job[ATTRIBUTE], tensor, job[LOCAL_NAME])
        if tensor == 0:
            call(job[CLEAR_ERROR])
            return 0, 0
        call_for_int(job[APPEND], job[HELD], tensor)
        call(job[RELEASE], tensor)
        kind = words(tensor)[TYPE_WORD]
    if kind != job[TENSOR] and kind != job[PARAMETER]:
        return 0, 0
    handle = tensor + 8 * job[HANDLE]
    keys = words(words(handle)[0])[job[KEY_SET]]
    if keys & ~job[PLAIN_KEYS]:
        return 0, 0

    form, failed = form * MIX + keys, 0
    for getter in range(DTYPE, STORAGE_SIZE + 1):
        job[OUT] = 0
        failed |= call_for_int(job[getter], handle, out)
        form = form * MIX + job[OUT]
    has_bytes = job[OUT] > 0
    failed |= call_for_int(job[DIM], handle, out)
    dimensions = job[OUT]
    for getter in range(SIZES, STRIDES + 1):
        if failed | call_for_int(job[getter], handle, out):
            return 0, 0
        for dim in range(dimensions):
            form = form * MIX + words(job[OUT])[dim]
    job[OUT] = 0
    if has_bytes and call_for_int(job[DATA], handle, out):
        return 0, 0
    return (form * MIX + dimensions) * MIX | 1, job[OUT]


def scan(address: int) -> None:
    """Compare the rows that have a gradient with the ledger or, with RECORDS, record the suspects.

    A suspect is listed as twice its index, plus one if more than its gradient is in doubt.
    """
    job = words(address)
    suspects, has_grad = words(job[SUSPECTS]), words(job[HAS_GRAD])
    records, found, news = job[RECORDS], 0, 0
    job[PLACE] = 0
    for turn in range(job[SUSPECT_COUNT] if records else job[COUNT]):
        index = suspects[turn] if records else turn
        param, grad = (
            call(job[LIST_ITEM], job[PARAMS], index),
            call(job[LIST_ITEM], job[GRADS], index),
        )

        # State is usually in the order of the parameters, and hashing a tensor runs Python.
        job[NEXT_PLACE], state = job[PLACE], 0
        cells = address + 8 * NEXT_PLACE
        if (
            call_for_int(job[DICT_NEXT], job[STATES], cells, cells + 8, cells + 16)
            and job[KEY] == param
        ):
            job[PLACE], state = job[NEXT_PLACE], job[VALUE]

        if has_grad[index] != (grad != job[NONE]):
            has_grad[index] ^= 1
            news |= OTHER_ROWS
        if grad == job[NONE]:
            continue
        names = call(job[LIST_ITEM], job[NAMES], index)
        doubts, columns = (2, 0) if names == job[NONE] else (0, 2 + call(job[TUPLE_SIZE], names))
        if state == 0 and columns > 2:
            state = call(job[DICT_ITEM], job[STATES], param)

        forms = words(job[FORMS] + 8 * index * job[WIDTH])
        addresses = words(job[ADDRESSES] + 8 * index * job[WIDTH])
        for column in range(columns):
            tensor = param if column else grad
            if column > 1:
                name = call(job[TUPLE_ITEM], names, column - 2)
                if name == job[NONE]:
                    continue
                tensor = call(job[DICT_ITEM], state, name) if state else 0
                if tensor:  # another thread may drop it while a kernel runs
                    call_for_int(job[APPEND], job[HELD], tensor)
            form, data = describe(address, tensor)
            if records:
                forms[column] = form
            elif form == 0 or form != forms[column]:
                doubts |= 2 if column else 1
            elif data != addresses[column]:
                addresses[column] = data
                news |= WRITTEN_MOVED if column else GRADS_MOVED
        if doubts and not records:
            suspects[found] = 2 * index + (doubts >> 1)
            found += 1
    job[SUSPECT_COUNT], job[NEWS] = found, news


class Scanner:
    """Points the scan at a ledger, which keeps alive all that it is given."""

    def __init__(
        self,
        access: compat.NativeAccess,
        params: list[Any],
        names: list[Any],
        has_grad: np.ndarray,
        suspects: np.ndarray,
    ) -> None:
        job = np.zeros(JOB_SIZE, np.int64)
        job[:HANDLE] = *_python_functions(), *access.getters
        job[[HANDLE, KEY_SET, COUNT]] = access.handle, access.key_set, len(params)
        job[[HAS_GRAD, SUSPECTS]] = has_grad.ctypes.data, suspects.ctypes.data
        objects: dict[int, Any] = {TENSOR: torch.Tensor, PARAMETER: torch.nn.Parameter, NONE: None}
        objects |= {DTENSOR: sharding.dtensor_class(), LOCAL_NAME: compat.LOCAL_TENSOR}
        for word, thing in (objects | {PARAMS: params, NAMES: names}).items():
            job[word] = id(thing)
        self._job, self._address, self._keys = job.data, job.ctypes.data, job.view(np.uint64).data
        self._scan = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(_compiled().address)  # keeps the GIL

    def point_at(self, forms: np.ndarray, addresses: np.ndarray) -> None:
        job = self._job
        job[WIDTH], job[FORMS], job[ADDRESSES] = (
            forms.shape[1],
            forms.ctypes.data,
            addresses.ctypes.data,
        )

    def allow_keys(self, keys: int) -> None:
        self._keys[PLAIN_KEYS] |= keys

    def compare(self, grads: list[Any], states: Any, held: list[Any]) -> tuple[int, int]:
        job = self._job
        job[GRADS], job[STATES], job[HELD] = id(grads), id(states), id(held)
        self._scan(self._address)
        return job[NEWS], job[SUSPECT_COUNT]

    def record(self, count: int, grads: list[Any], states: Any) -> None:
        self._job[RECORDS], self._job[SUSPECT_COUNT] = 1, count
        self.compare(grads, states, [])
        self._job[RECORDS] = 0


@cache
def _compiled() -> Any:
    return native.compile_function(
        native.specialise(scan, (OTHER_ROWS, GRADS_MOVED, WRITTEN_MOVED))
    )


@cache
def _python_functions() -> list[int]:
    return [compat.address_of(getattr(ctypes.pythonapi, name)) for name in PYTHON_FUNCTIONS]
