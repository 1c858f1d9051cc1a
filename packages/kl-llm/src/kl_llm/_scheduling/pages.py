"""Hands out the pages of the cache, and finds those that already hold the start of a prompt."""

from __future__ import annotations

import array
import hashlib
from collections import OrderedDict

from kl_llm._config import SPARE_PAGES
from kl_llm._scheduling.request import Request


class Pages:
    """The `count` pages that requests may use, each for `size` tokens.

    If it `reuses` pages, a full one is known by a digest of all the tokens up to its end. Requests that start alike
    then share it, and it keeps its contents after the last of them, until its memory is needed.
    """

    def __init__(self, count: int, size: int, *, reuses: bool) -> None:
        self.count = count
        self.size = size
        self._reuses = reuses
        # The pages that no request uses. The first is the next to be taken.
        self._free = OrderedDict.fromkeys(range(SPARE_PAGES, SPARE_PAGES + count))
        self._users = [0] * (SPARE_PAGES + count)
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def admit(self, request: Request, spare: int) -> bool:
        """Give a request its pages, if `spare` more are left then. Its position skips the pages that it reuses."""
        found = []
        # The last token is the input of a step, which writes to its page.
        for digest in self._digests_of(request, len(request.tokens) - 1):
            if digest not in self._by_digest:
                break
            found.append(self._by_digest[digest])
        missing = -(-len(request.tokens) // self.size) - len(found)
        if missing + sum(page in self._free for page in found) + spare > self.free:
            return False
        for page in found:
            self._use(request, page)
        for _ in range(missing):
            self.add(request)
        request.position = len(found) * self.size
        return True

    def add(self, request: Request) -> None:
        """Give a request one more page. One must be free."""
        page = next(iter(self._free))
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self._use(request, page)

    def share(self, request: Request) -> None:
        """Let later requests find the pages that this one has filled. They run after it, so it need not have run."""
        filled = min(request.position, len(request.tokens))
        for page, digest in zip(request.pages, self._digests_of(request, filled), strict=False):
            if self._by_digest.setdefault(digest, page) == page:
                self._digests[page] = digest

    def release(self, request: Request) -> None:
        """Take a request's pages back. Its last ones will be overwritten first, since fewer prompts share them."""
        self.share(request)
        while request.pages:
            page = request.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)

    def forget(self) -> None:
        """Reuse nothing that the pages hold now."""
        self._by_digest.clear()
        self._digests.clear()

    def _use(self, request: Request, page: int) -> None:
        self._free.pop(page, None)
        self._users[page] += 1
        request.pages.append(page)

    def _digests_of(self, request: Request, length: int) -> list[bytes]:
        """The digest of each full page among the request's first `length` tokens."""
        count = length // self.size if self._reuses else 0
        digests = request.digests
        for start in range(len(digests) * self.size, count * self.size, self.size):
            before = digests[-1] if digests else b""
            tokens = array.array("i", request.tokens[start : start + self.size])
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests[:count]
