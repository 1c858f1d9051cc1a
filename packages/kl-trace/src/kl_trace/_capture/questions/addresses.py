"""What the model's code gets in a trace for a tensor's address, and for its storage."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from kl_trace._capture.questions.identity import Identity
from kl_trace._capture.questions.layout import LayoutQuestions
from kl_trace._example.origin import asker_behind, refusal


@dataclass(frozen=True, eq=False)
class Address:
    """What `tensor.data_ptr()` gives in a trace: `offset` bytes into storage number `storage`.

    Storages start at multiples of 16, so an address can answer `% 16`, and can be compared with another. It reports
    those questions to `layouts` and `identity`. Any use as a plain number is refused.
    """

    storage: int
    offset: Any
    tensor: torch.Tensor
    identity: Identity
    layouts: LayoutQuestions

    def __mod__(self, divisor: Any) -> Any:
        if type(divisor) is not int or divisor <= 0 or 16 % divisor:
            self._refuse()
        asker = asker_behind(sys._getframe(1))
        remainder = self.offset % divisor
        if asker is None:
            return remainder
        return self.layouts.alignment(asker, self.tensor, remainder)

    def __add__(self, step: Any) -> Any:
        return replace(self, offset=self.offset + step) if isinstance(step, (int, torch.SymInt)) else self._refuse()

    def __sub__(self, step: Any) -> Any:
        return self + -step if isinstance(step, (int, torch.SymInt)) else self._refuse()

    __radd__ = __add__

    def __and__(self, mask: Any) -> Any:
        return self % (mask + 1)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Address):
            self.identity.compare("separate", (self.tensor, other.tensor))
            return self.storage == other.storage and self.offset == other.offset
        if other == 0:  # A test for a null pointer.
            return False
        return self._refuse()

    def _refuse(self, *_: Any) -> Any:
        raise refusal(
            "uses a tensor's address as a number, and addresses differ in each run",
            "Pass the tensors to the kernel, as a tuple if there are many. Only alignment up to 16 can be asked.",
        )

    __int__ = __index__ = __float__ = __hash__ = __floordiv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __rsub__ = __mul__ = __rshift__ = __or__ = __xor__ = _refuse


@dataclass(frozen=True, eq=False)
class StorageHandle:
    """What `tensor.untyped_storage()` gives. It can be compared with others, by itself or by its address."""

    start: Address

    def data_ptr(self) -> Address:
        return self.start

    def __getattr__(self, name: str) -> Any:
        raise refusal(f"asks a tensor's storage for {name!r}, which a graph does not keep", "Use the tensor itself.")
