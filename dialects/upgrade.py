"""Brings a function in an older version of the text format up to the present one."""

from xdsl.dialects.builtin import IntAttr
from xdsl.utils.exceptions import VerifyException

from .analysis.purposes import record_purposes
from .attributes import piece_attr
from .func import FORMAT_VERSION, FuncOp
from .ops import global_type_of, set_type, type_of


def upgrade(func: FuncOp) -> None:
    """Upgrade in place. A function that is invalid stays as it is, for the verifier to report."""
    if func.version == FORMAT_VERSION:
        return
    try:
        func.verify()
    except VerifyException:
        return
    record_purposes(func.block, func.info)
    if func.info.partitioned:
        # Version 1 did not say what a rank's values are pieces of.
        for op in func.walk():
            for value in (*op.results, *(value for region in op.regions for value in region.block.args)):
                if global_type_of(value) == type_of(value):
                    set_type(value, piece_attr(type_of(value), None))
    func.properties["version"] = IntAttr(FORMAT_VERSION)
