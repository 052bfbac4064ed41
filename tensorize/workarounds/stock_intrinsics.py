"""`TuneContext` imports all of TVM's stock intrinsics, which takes many seconds to parse.

The search uses none of them. The stub would hide them from the user, so only a worker has it.
"""

import sys
import types

MODULE = "tvm.s_tir.tensor_intrin"


def hide_stock_intrinsics() -> None:
    sys.modules.setdefault(MODULE, types.ModuleType(MODULE))
