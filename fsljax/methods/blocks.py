"""`vmap` with a bound on its memory."""

from collections.abc import Callable
from typing import Any

import jax

_BLOCK_FLOATS = 2**23


def map_in_blocks(function: Callable[..., Any], arguments: tuple[Any, ...], floats_each: int) -> Any:
    """Maps `function` over the first axis of `arguments`, as `vmap` does.

    `floats_each` is the number of floats that one call holds in memory. If all rows at once would take too
    much, they are mapped in successive blocks.
    """
    block = max(1, _BLOCK_FLOATS // max(1, floats_each))
    if block >= len(arguments[0]):
        return jax.vmap(function)(*arguments)
    return jax.lax.map(lambda row: function(*row), arguments, batch_size=block)
