"""A GPU artifact's launches, as `compile --json` lists them."""

from typing import Any

from tensorize.runtime.artifact import Plan
from tensorize.sizes import typical


def launches_of(plan: Plan) -> list[dict[str, Any]]:
    """At the typical sizes. A figure that the vendor's compiler does not give is None."""
    kernels, launches = plan.facts.get("kernels", {}), []
    for symbol, _, source in plan.steps if kernels else ():
        kernel = kernels[symbol]
        blocks = plan.variation.blocks.get(symbol) if plan.variation else None
        grid = kernel["grid"] if blocks is None else [typical(blocks), 1, 1]
        usage = {
            key: kernel.get(key) for key in ("block", "shared_bytes", "registers", "spill_bytes")
        }
        launches.append({"kernel": symbol, "source": source, "grid": grid, **usage})
    return launches
