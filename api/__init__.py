"""The public calls: the only place that wires the stages together."""

import torch

from ..versions import check_torch

# Before anything imports a part of torch that another release may lack.
check_torch(torch.__version__)
