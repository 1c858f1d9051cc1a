"""Notices cheaply that something in a survey may have changed."""

from __future__ import annotations

import collections
import itertools
import operator
import threading
import weakref
from typing import Any

import torch

from kl_trace._capture.python_state import contents
from kl_trace._compat.change_marks import (
    dict_versions,
    is_unwritten,
    mark_unwritten,
    report_list_writes,
    storage_address,
    version_of,
)
from kl_trace._jit.checksums import checksums
from kl_trace._jit.survey import Survey

_ABSENT = object()


class _Marks:
    """Marks storages as unwritten, and gives each mark a new number. A write to the storage removes its mark.

    Two watches may cover one storage. If it is written and one watch marks it again, the other watch still learns of
    the write, because the mark's number has changed.
    """

    def __init__(self) -> None:
        self.total = 0
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._reporting: object = None

    def mark(self, tensor: torch.Tensor) -> int | None:
        """Mark the tensor's storage, and give the number of that mark. None if it takes no mark."""
        with self._lock:
            if self._reporting is None:
                self._reporting = report_list_writes(self._forget)
            if self.number(tensor) is None:
                self.total += 1
                self._numbers[tensor.untyped_storage()] = self.total
                if not (tensor.numel() and mark_unwritten(tensor)):
                    return None
            return self.number(tensor)

    def number(self, tensor: torch.Tensor) -> int | None:
        """The number of the mark that the tensor's storage still has, if any."""
        return self._numbers.get(tensor.untyped_storage()) if is_unwritten(tensor) else None

    def _forget(self, storages: list[torch.UntypedStorage]) -> None:
        """Drop the numbers of storages that are being written in a way that may leave PyTorch's mark in place."""
        with self._lock:
            for storage in storages:
                if self._numbers.pop(storage, None) is not None:
                    self.total += 1


_MARKS = _Marks()


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else int(version_of(tensor))


class Watch:
    """Detects later changes to the objects and tensors that `survey` found, at far less cost than a new survey.

    A tensor has changed if its version has, if it has another storage, or if its storage has lost its mark. The mark
    shows the writes that no version counts: those through `.data`, and those to a tensor from `inference_mode`.

    A tensor that takes no mark is compared by a checksum, which is slow. `unmarked_on_gpu` counts those on a GPU.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._tensors = tensors = [*survey.weights.values(), *survey.others]
        self._marks = list(map(_MARKS.mark, tensors))
        self._total = _MARKS.total
        self._addresses = list(map(storage_address, tensors))
        self._all_versions = list(map(_version, tensors))
        self._marked = [tensor for tensor, mark in zip(tensors, self._marks, strict=True) if mark is not None]
        self._unmarked = {at: tensor for at, tensor in enumerate(tensors) if self._marks[at] is None and tensor.numel()}
        self.unmarked_on_gpu = sum(tensor.is_cuda for tensor in self._unmarked.values())
        self._checksums = checksums(self._unmarked.values())
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(version_of, self._versioned))
        self._read_dicts = dict_versions(survey.dicts)
        self._dicts = self._read_dicts()
        # Python compares a list or a set of texts in one call, such as the names of a layer's active adapters.
        self._simple = list(filter(_holds_only_texts, survey.holders))
        self._copies = [holder.copy() for holder in self._simple]
        others = itertools.filterfalse(_holds_only_texts, survey.holders)
        self._items = [(holder, _items_of(holder)) for holder in others]

    def is_quiet(self) -> bool:
        """Whether nothing has changed. False may be a false alarm. This is the hot path."""
        if self._read_dicts() != self._dicts or list(map(version_of, self._versioned)) != self._versions:
            return False
        if not all(map(is_unwritten, self._marked)) or list(map(storage_address, self._tensors)) != self._addresses:
            return False
        if self._total != (total := _MARKS.total):
            if list(map(_MARKS.number, self._tensors)) != self._marks:
                return False
            self._total = total
        for namespace, name, value in self.survey.globals:
            if namespace.get(name, _ABSENT) is not value:
                return False
        for holder, items in self._items:
            if not _are_same(_items_of(holder), items):
                return False
        return self._simple == self._copies and not (self._unmarked and self._with_other_checksums())

    def _with_other_checksums(self) -> set[int]:
        """The positions of the tensors with no mark whose contents have changed."""
        if self.unmarked_on_gpu and torch.cuda.is_current_stream_capturing():  # Nothing can be waited for.
            return set()
        found = zip(self._unmarked, checksums(self._unmarked.values()), self._checksums, strict=True)
        return {at for at, now, before in found if now != before}

    def changed_weights(self, now: Survey) -> dict[str, torch.Tensor]:
        """The weights whose values may have changed. `now` is a later survey, whose facts are still the same."""
        written = self._with_other_checksums()
        changed = set()
        for at, (name, old) in enumerate(self.survey.weights.items()):
            new = now.weights.get(name, old)
            before = (self._all_versions[at], self._addresses[at], self._marks[at])
            is_same = new is old and (_version(new), storage_address(new), _MARKS.number(new)) == before
            if not is_same or at in written:
                changed.add(name)
        return {name: tensor for name, tensor in now.weights.items() if name in changed}


def _holds_only_texts(holder: Any) -> bool:
    return type(holder) in (list, set, collections.deque) and all(type(item) is str for item in holder)


def _items_of(holder: Any) -> list[Any]:
    return list(holder) if type(holder) is list else [item for _, item in contents.read(holder) or ()]


def _are_same(now: list[Any], before: list[Any]) -> bool:
    """Whether a holder still has the same items.

    Items are compared by identity. An array's contents come as new bytes each time, so those are compared by value.
    """
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or (type(now[0]) is type(before[0]) is bytes and now == before)
