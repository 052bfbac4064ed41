import subprocess
import sys

CHECK = """
import sys
from tvm.s_tir import meta_schedule
from tensorize.workarounds.stock_intrinsics import MODULE, hide_stock_intrinsics

assert MODULE not in sys.modules
sys.modules[MODULE] = None  # makes importing it fail
try:
    meta_schedule.TuneContext()
except ImportError:
    del sys.modules[MODULE]
    hide_stock_intrinsics()
    meta_schedule.TuneContext()
else:
    sys.exit("TuneContext no longer imports the stock intrinsics")
"""


def test_a_tune_context_still_imports_every_stock_intrinsic():
    subprocess.run([sys.executable, "-c", CHECK], check=True)
