"""What the secure intrinsics, their bodies and the runtime's kernels agree on."""

import dataclasses

from fedcore.types.tensors import DType

BOUNDED_SUM = "federated_secure_sum"
BITWIDTH_SUM = "federated_secure_sum_bitwidth"
MODULAR_SUM = "federated_secure_modular_sum"
SELECT = "federated_secure_select"

BOUND_NAMES = {BOUNDED_SUM: "max_input", BITWIDTH_SUM: "bitwidth", MODULAR_SUM: "modulus"}
INTRINSICS = frozenset([*BOUND_NAMES, SELECT])


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Says that an aggregate is the secure sum `intrinsic` over the tensors `fields`.

    The aggregate's zero then starts with one uint64 for each tensor: its modulus, or its largest
    allowed input.
    """

    intrinsic: str
    fields: tuple[str, ...]

    @property
    def is_modular(self) -> bool:
        return self.intrinsic == MODULAR_SUM

    def out_of_range(self, leaf: int, index: str, value: str, bound: str) -> str:
        return (
            f"{self.intrinsic}: expected {self.fields[leaf]}{index} to be between 0 and {bound}, "
            f"found {value}."
        )

    def overflow(self, leaf: int, dtype: DType) -> str:
        return overflow_message(self.intrinsic, self.fields[leaf], dtype)


def overflow_message(intrinsic: str, field: str, dtype: DType) -> str:
    """What every integer sum, secure or not, says of a total that does not fit."""
    remedy = {"int64": "uint64 or smaller inputs", "uint64": "smaller inputs"}
    return (
        f"{intrinsic}: the total of {field} does not fit in {dtype.name}. "
        f"Use {remedy.get(dtype.name, 'a wider dtype, such as int64')}."
    )
