"""A short name for a nested value, which changes when any of its bytes do."""

import json
from typing import Any

from xxhash import xxh3_64_hexdigest

from pathkernel.core.batches import map_leaves
from pathkernel.store.codec import encode


def digest_of(value: Any) -> str:
    """Equal for equal values, whatever their tensors' device and layout."""

    def as_stored(leaf: Any) -> Any:
        return leaf.detach().cpu().contiguous() if hasattr(leaf, "contiguous") else leaf

    outline = encode(map_leaves(as_stored, value), lambda data, _: xxh3_64_hexdigest(data))
    return xxh3_64_hexdigest(json.dumps(outline).encode())
