"""Hands out the pages of the cache, and finds those that already hold the start of a prompt."""

from __future__ import annotations

import array
import hashlib
from collections import OrderedDict

from kl_llm._config import SPARE_PAGES
from kl_llm._scheduling.request import Request


class Pages:
    """The `count` pages that requests may use, each for `size` tokens.

    `reuses` turns on prefix caching. A full page is then known by a digest of all the tokens up to its end, so requests
    that start alike share it. When the last of them ends, the page keeps its contents until its memory is needed.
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
        """Give a request the pages for its tokens. Returns False instead if fewer than `spare` would then be free.

        The request's position moves past the pages that it finds in the prefix cache.
        """
        found = []
        # The last token is the input of a step, which writes to its page.
        for digest in self._digests_of(request, len(request.tokens) - 1):
            if digest not in self._by_digest:
                break
            found.append(self._by_digest[digest])
        missing = -(-len(request.tokens) // self.size) - len(found)
        found_among_free = sum(page in self._free for page in found)
        if missing + found_among_free + spare > self.free:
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
        """Enter the request's full pages in the prefix cache.

        The work that fills them may still be queued. That is safe, since a later request's work is queued behind it.
        """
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
        """Empty the prefix cache, so that nothing which the pages hold now is reused."""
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
