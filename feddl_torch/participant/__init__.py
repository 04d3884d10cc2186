"""What a client does in a round: it trains, in the way that the plan asks for, and encodes its update."""

from collections.abc import Iterable, Iterator, Sequence

from feddl_torch.blocks import Block
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.request import Member, Request
from feddl_torch.participant.dp_sgd import train_privately
from feddl_torch.privacy.plan import Collection


def uploads(
    request: Request, engine: Engine, collection: Collection, senders: Sequence[int], members: Iterable[Member]
) -> Iterator[Block]:
    """What the senders send. `members` are those of them that have data."""
    if collection.dp_sgd is None:
        blocks = engine.train(request, members)
    else:
        blocks = train_privately(request, engine, members, collection.dp_sgd)
    return blocks if collection.encoder is None else collection.encoder.uploads(blocks, senders)
