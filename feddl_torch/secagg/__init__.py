"""SecAgg+ (Bonawitz et al. 2017; Bell et al. 2020): a server learns the sum of integer vectors and nothing else.

Client and server are state machines that exchange bytes. The claim is for a server that follows the protocol.
"""

from feddl_torch.secagg.client import SumClient
from feddl_torch.secagg.messages import Phase
from feddl_torch.secagg.server import Exchange, SumServer, secure_sum
from feddl_torch.secagg.settings import SecureAggregation, SumTerms

__all__ = ["Exchange", "Phase", "SecureAggregation", "SumClient", "SumServer", "SumTerms", "secure_sum"]
